"""The HTTP server: its routes, its socket, and how it stops."""

import asyncio
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from types import FrameType

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from puna.errors import PunaError
from puna.server.access import Access
from puna.server.exchange import Completions
from puna.server.metrics import Metrics
from puna.server.replies import Json, describe_error
from puna.server.requests import KINDS, RequestError
from puna.server.responder import Responder
from puna.server.stepper import Stepper

GRACE_SECONDS = 5
"""For the requests in hand to finish, once the server has been told to stop."""


def listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: a client that is given "localhost" tries both, and one given 127.0.0.1 does not.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family)
    except UnicodeError:
        raise PunaError(f"--host {host!r} is not a name or an address") from None
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise PunaError(f"cannot listen on {host} port {port}: {cause}; change --host or --port") from None
    # Connections inherit it. Otherwise an event may wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _routes(completions: Completions) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    name = completions.responder.defaults.name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "puna"}

    async def admit(request: Request) -> None:
        completions.access.check(request.headers)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models", dependencies=[Depends(admit)])
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}", dependencies=[Depends(admit)])
    async def model(wanted: str) -> Json:
        completions.responder.check_name(wanted)
        return card

    @app.get("/metrics", dependencies=[Depends(admit)])
    async def metrics() -> Response:
        return Response(generate_latest(completions.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(PunaError)
    async def refused(_: Request, error: PunaError) -> Response:
        status, body = describe_error(error)
        return JSONResponse(body, status)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        problem = f"{request.method} {request.scope['path'][:100]} is not supported"
        return await refused(request, RequestError(problem, error.status_code))

    for path in KINDS:
        app.router.add_route(path, completions, methods=["POST"])  # type: ignore[arg-type]
    return app


class Server(uvicorn.Server):
    def __init__(self, responder: Responder, keys: Sequence[str], max_bytes: int, max_sequences: int) -> None:
        config = uvicorn.Config(
            "",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep theirs, or one may send as the server closes
            timeout_graceful_shutdown=GRACE_SECONDS + 2,
        )
        super().__init__(config)
        self._responder, self._keys, self._limits = responder, keys, (max_bytes, max_sequences)
        self._failure: BaseException | None = None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Until a signal, or a fault of the device, after which no answer could be trusted."""
        model, access = self._responder.model, Access(self._keys, all(map(is_loopback, sockets or ())))
        stepper = Stepper(model, self._fail)
        self._completions = Completions(self._responder, stepper, access, Metrics(stepper), *self._limits)
        try:
            self.config.app = _routes(self._completions)
            await super().serve(sockets)
        finally:
            self._completions.preparers.shutdown(cancel_futures=True)
            stepper.close()
        if self._failure:
            raise self._failure

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._completions.close)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the grace. Unlike uvicorn's, this lets the process end by returning."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._completions.close)
        self.should_exit = True

    def _fail(self, error: BaseException) -> None:
        self._failure, self.should_exit = error, True
        self._completions.close()
