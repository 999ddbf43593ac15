"""Asks every caller for the worker's key."""

from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from router.protocol.asgi import respond_error
from router.protocol.keys import presented_key, wrong_key


class RequireKey:
    """Plain ASGI: Starlette's `BaseHTTPMiddleware` would hide a client's leaving from the app."""

    def __init__(self, app: ASGIApp, key: SecretStr) -> None:
        self._app, self._key = app, key.get_secret_value().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            key = presented_key(scope)
            if not compare_digest(key, self._key):
                await respond_error(send, wrong_key(key))
                return
        await self._app(scope, receive, send)
