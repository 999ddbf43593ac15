"""A private network for pods: EndpointSlices refuse loopback addresses."""

import asyncio
import contextlib
import itertools
import secrets
import subprocess

from tests.tools import tool, unavailable

# From the range that RFC 2544 reserves for tests.
SUBNET = f"198.18.{secrets.randbelow(256)}"
HOST = f"{SUBNET}.1"


class Network:
    """The bridge has a namespace of its own, out of reach of the host's firewall rules."""

    def __init__(self, stack):
        self._stack, self._numbers = stack, itertools.count(2)
        try:
            self._switch = self._namespace(f"pg{secrets.token_hex(4)}")
        except subprocess.CalledProcessError:
            unavailable("`ip netns add` was refused: run this test as root")
        _ip(f"-n {self._switch} link add switch up type bridge")
        self._plug("", f"{self._switch}h", HOST)
        stack.callback(_ip, f"link delete {self._switch}h")

    def add_pod(self):
        """Its address, and the words that run a command there, with mounts of its own."""
        number = next(self._numbers)
        name, address = self._namespace(f"{self._switch}-{number}"), f"{SUBNET}.{number}"
        self._plug(f"-n {name}", name, address)
        return address, [tool("ip"), "netns", "exec", name]

    def _namespace(self, name):
        _ip(f"netns add {name}")
        self._stack.callback(_ip, f"netns delete {name}")
        return name

    def _plug(self, where, link, address):
        _ip(f"{where} link add {link} type veth peer name {link} netns {self._switch}")
        _ip(f"{where} address add {address}/24 dev {link}")
        _ip(f"{where} link set {link} up")
        _ip(f"-n {self._switch} link set {link} master switch up")


@contextlib.asynccontextmanager
async def offered_to_pods(port):
    """Relay a loopback port to the same port of the host's address on the pods' network."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, HOST, port)):
        yield


def _ip(arguments):
    subprocess.run([tool("ip"), *arguments.split()], check=True)
