"""A real Kubernetes control plane on loopback. It runs no pods: see kubelet.py."""

import contextlib
import json
import secrets
import ssl
import subprocess
import time

import httpx

from tests.deploy.chart import decoded, helm
from tests.support import free_port
from tests.tools import tool

CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,disruption"


class Cluster:
    def __init__(self, folder, stack, address):
        """`address` is one more that the certificate names, for pods to call."""
        self._folder, self._stack = folder, stack
        self.port, self.certificate = free_port(), folder / "tls.crt"
        self._kubeconfig, token = folder / "kubeconfig", secrets.token_hex()
        url = f"https://127.0.0.1:{self.port}"
        self._write_credentials(url, token, address)
        self.api = stack.enter_context(
            httpx.Client(
                base_url=url,
                headers={"authorization": f"Bearer {token}"},
                verify=ssl.create_default_context(cafile=self.certificate),
                timeout=60,
            )
        )
        self._start_servers()

    def call(self, method, path, body=None, **params):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"content-type": f"application/{kind}"}
        response = self.api.request(method, path, json=body, params=params, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def create(self, path, name, labels=None, **fields):
        return self.call("POST", path, {"metadata": {"name": name, "labels": labels}, **fields})

    def namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("/api/v1/namespaces", name, labels)
        return Namespace(self, name)

    def helm(self, *arguments, values=None):
        return helm(f"--kubeconfig={self._kubeconfig}", *arguments, values=values)

    def _write_credentials(self, url, token, address):
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt"
        names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,IP:{address}"]
        subprocess.run(request.split() + names, cwd=self._folder, check=True, capture_output=True)
        (self._folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        server = {"server": url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))

    def _start_servers(self):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            f"""--listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
            --initial-cluster=default={peer}""",
        )
        server = self._start(
            "kube-apiserver",
            f"""--etcd-servers={etcd} --secure-port={self.port} --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24
            --service-account-key-file=tls.key --service-account-signing-key-file=tls.key
            --service-account-issuer=https://127.0.0.1""",
        )
        while not self._is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()
            time.sleep(0.1)
        self._start(
            "kube-controller-manager",
            f"""--kubeconfig=kubeconfig --controllers={CONTROLLERS}
            --leader-elect=false --secure-port=0""",
        )

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def _start(self, name, flags):
        with (self._folder / f"{name}.log").open("w") as log:
            command = [tool(name), *flags.split()]
            process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


class Namespace:
    """Holds one release, named prefixgate."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def path(self, resource, group=None):
        return f"/{f'apis/{group}' if group else 'api'}/v1/namespaces/{self.name}/{resource}"

    def list(self, resource, group=None, **params):
        return self.cluster.call("GET", self.path(resource, group), **params)["items"]

    def pods(self, component):
        return self.list("pods", labelSelector=f"app.kubernetes.io/component={component}")

    def secret(self, name):
        return decoded(self.cluster.call("GET", self.path(f"secrets/{name}")))

    def install(self, values):
        flags = ["--install", f"--namespace={self.name}"]
        return self.cluster.helm("upgrade", *flags, "prefixgate", values=values)

    def uninstall(self):
        self.cluster.helm("uninstall", "prefixgate", f"--namespace={self.name}")
