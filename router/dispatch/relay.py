"""Passes one attempt's answer to the client, within the timeouts."""

import asyncio

import aiohttp

from router.dispatch.attempt import Attempt
from router.dispatch.client import Client, Reply
from router.dispatch.failures import WorkerFailed
from router.protocol.errors import ClientLeft
from router.settings.gateway import Timeouts


async def relay(
    attempt: Attempt, client: Client | None, session: aiohttp.ClientSession, timeouts: Timeouts
) -> None:
    """Without a `client`, the answer is dropped. Raises `WorkerFailed` or `ClientLeft`."""
    clock, editor = asyncio.get_running_loop().time, attempt.editor
    idle, renew_at, writing = timeouts.idle, 0.0, False
    try:
        async with asyncio.timeout(timeouts.first_byte) as timeout:
            events = await attempt.start(session)
            if client is None:
                return None
            if isinstance(events, Reply):
                writing = True
                return await client.reply(events)
            await client.begin_stream()
            while True:
                if (now := clock()) > renew_at:  # A new timer for every chunk would be costly.
                    renew_at = now + idle / 8
                    timeout.reschedule(renew_at + idle)
                writing = True
                await client.write(events, editor.closed)
                writing = False
                if editor.closed:
                    return None
                events = await attempt.read()
    except TimeoutError as error:
        if writing:
            raise ClientLeft from None  # It stopped reading: the worker is blameless.
        raise WorkerFailed("it went silent", 504) from error
    finally:
        attempt.close()
