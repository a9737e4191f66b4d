"""The routes, and what guards them: the key, and the type and size of a body."""

import asyncio
import functools
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from specjax.errors import CancelledError
from specjax.models import as_target
from specjax.server.bodies import Body, ChatBody, TextBody
from specjax.server.choices import Json
from specjax.server.exchange import Exchange
from specjax.server.faults import describe
from specjax.server.metrics import Metrics
from specjax.server.service import Service

Handler = Callable[[Request], Awaitable[Response]]


class Routes:
    def __init__(self, service: Service, api_key: str | None, max_bytes: int) -> None:
        self._service, self._key, self._max_bytes = service, api_key, max_bytes
        self._metrics, self._started = Metrics(service.engine), int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        """An event loop holds its tasks only weakly."""

    def app(self) -> Starlette:
        def route(path: str, handler: Handler, method: str = "GET") -> Route:
            return Route(path, functools.partial(self._guarded, handler), methods=[method])

        routes = [
            Route("/health", lambda _: JSONResponse({"status": "ok"})),
            route("/metrics", self._show_metrics),
            route("/v1/models", self._list_models),
            route("/v1/models/{name:path}", self._show_model),
            route("/v1/completions", functools.partial(self._complete, TextBody), "POST"),
            route("/v1/chat/completions", functools.partial(self._complete, ChatBody), "POST"),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _failure})

    async def _guarded(self, handler: Handler, request: Request) -> Response:
        try:
            self._check_key(request)
            response = await handler(request)
        except Exception as error:
            response = _failure(request, error)
        self._metrics.responses.labels(response.status_code).inc()
        return response

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._key is not None and not hmac.compare_digest(given, self._key.encode()):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise HTTPException(HTTPStatus.UNAUTHORIZED, message)

    async def _show_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model()]})

    async def _show_model(self, request: Request) -> Response:
        self._service.require_model(request.path_params["name"])
        return JSONResponse(self._model())

    def _model(self) -> Json:
        card = {"id": self._service.name, "object": "model", "created": self._started}
        context = as_target(self._service.engine.target).context_length
        return card | {"owned_by": "specjax", "max_model_len": context}

    async def _complete(self, kind: type[Body], request: Request) -> Response:
        content = await self._read(request)
        body, exchange = await run_in_threadpool(self._service.start, kind, content)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, exchange)))
        watcher.add_done_callback(self._watchers.discard)
        if not body.stream:
            return JSONResponse(await exchange.whole())
        events = exchange.events(body.stream_options.include_usage)
        events = _after(await anext(events), events)  # so that an early failure has its status
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)

    async def _read(self, request: Request) -> bytes:
        """A web page may send other types to any address unasked, but not JSON."""
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            message = "Send the body with Content-Type: application/json."
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        content = bytearray()
        try:
            async for chunk in request.stream():
                if len(content) + len(chunk) > self._max_bytes:
                    message = f"The body has more than this server's {self._max_bytes:,} bytes."
                    raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
                content += chunk
        except ClientDisconnect:
            raise CancelledError("The client left.") from None
        return bytes(content)

    async def _watch(self, request: Request, exchange: Exchange) -> None:
        """The server reports a disconnection when the client leaves, or when the reply is sent."""
        start = time.perf_counter()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        exchange.cancel()
        self._metrics.record(list(exchange.submissions), time.perf_counter() - start)


def _failure(_: Request, error: Exception) -> Response:
    status, body = describe(error)
    return JSONResponse(body, status)


async def _after(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for event in rest:
        yield event
