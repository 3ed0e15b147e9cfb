"""Making it safe for a site to repeat a request whose answer was lost.

A SuperNode repeats such a request, but the SuperLink has acted on it by then: it counts a message
as delivered, or refuses a part that it has already. So the site gives each request a key, and the
server gives a repeat the first one's answer. Neither app ever sees a message twice.
"""

import asyncio
import hashlib
import secrets
from typing import Any
from weakref import WeakValueDictionary

import httpx
from cachetools import TTLCache
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

_HEADER = "idempotency-key"
_PULL = "/v1/fleet/pull-messages"
# The other requests do the same however often they are made.
_KEYED = (_PULL, "/v1/fleet/activate-node", "/v1/fleet/push-messages", "/v1/fleet/push-object")
# A site gives up on a request within two minutes.
_SECONDS_KEPT, _BYTES_KEPT, _BYTES_OF_AN_ENTRY = 300, 2**27, 1024


class KeyedRequests(NodeAuthHttpInterceptor):
    """The site's half, which takes the place of the interceptor that signs its requests."""

    def __init__(self, *keys: Any) -> None:
        super().__init__(*keys)
        self._secret = secrets.token_bytes()

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        """Send a request under a key that only its repeats share, and that nobody can guess."""
        request = context.request
        if request.url.path in _KEYED:
            digest = hashlib.sha256(self._secret + request.url.raw_path + request.content)
            request.headers[_HEADER] = digest.hexdigest()
        try:
            response = super().intercept(context, call_next)
        except httpx.TransportError as error:
            if "certificate" in str(error).lower():
                raise
            # Flower never repeats after a proxy's error, or after one that mentions TLS.
            raise httpx.ReadError(type(error).__name__) from error
        # All polls are alike, so each repeats the last until one has brought a message.
        if request.url.path == _PULL and response.is_success and response.content:
            self._secret = secrets.token_bytes()
        return response


class SameAnswers(BaseHTTPMiddleware):
    """The server's half. It keeps no refusal, so only members can fill its memory."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._answers: TTLCache[str, Response] = TTLCache(
            _BYTES_KEPT, _SECONDS_KEPT, getsizeof=lambda kept: len(kept.body) + _BYTES_OF_AN_ENTRY
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Leave the other routes alone, of which some stream."""
        handle = super().__call__ if scope.get("path") in _KEYED else self.app
        await handle(scope, receive, send)

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Pass a request on, unless one with its key has had an answer with content."""
        if not (key := request.headers.get(_HEADER)):
            return await call_next(request)
        await request.body()  # A request that is stuck half way must not hold up its repeat.
        async with self._turns.setdefault(key, asyncio.Lock()):
            if kept := self._answers.get(key):
                return kept
            stream: Any = await call_next(request)
            body = b"".join([part async for part in stream.body_iterator])
            answer = Response(body, stream.status_code, stream.headers)
            if body and answer.status_code == httpx.codes.OK:
                self._answers[key] = answer
            return answer
