"""One completion over HTTP. It speaks ASGI itself, so as to spend little on each token."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive, Scope, Send

from puna.errors import PunaError
from puna.server.access import Access
from puna.server.metrics import Metrics
from puna.server.replies import Json, Reply, describe_error, to_json
from puna.server.requests import KINDS, ChatRequest, Request, RequestError, decode, parse
from puna.server.responder import Responder
from puna.server.stepper import Stepper

PATIENCE_SECONDS = 60.0
"""For a client to send its body, or to read on."""
CLIENT_GONE = 499
_WRITE_BYTES = 1 << 16
_SMALL_BYTES = 1 << 13
"""Such a body is parsed in less time than handing it to a thread takes."""

_log = logging.getLogger("puna")


@dataclass
class Completions:
    """The ASGI application behind both completion endpoints."""

    responder: Responder
    stepper: Stepper
    access: Access
    metrics: Metrics
    max_bytes: int
    max_sequences: int
    sequences: int = 0
    """Of the requests in hand. One that has not been read yet counts as one."""
    closing: bool = False
    preparers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "prepare"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Exchange(self, HttpRequest(scope, receive), send).run()

    def close(self) -> None:
        """Fail the requests in hand, and any that follow."""
        self.closing = True
        self.stepper.cancel_all()


class _Exchange:
    def __init__(self, service: Completions, http: HttpRequest, send: Send) -> None:
        self._service, self._http, self._send = service, http, send
        self._arrival = time.monotonic()
        self._places = 0
        self._streaming = False

    async def run(self) -> None:
        status = CLIENT_GONE
        try:
            status = await self._respond()
        except ClientDisconnect:
            pass
        finally:
            self._service.sequences -= self._places
            self._service.metrics.requests.labels(status).inc()

    async def _respond(self) -> int:
        try:
            self._service.access.check(self._http.headers)
            self._reserve(1)
            answering = asyncio.create_task(self._answer(await self._body()))
            leaving = asyncio.ensure_future(self._http.receive())  # all that can follow the body
            try:
                done, _ = await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
            if answering not in done:
                return CLIENT_GONE
            answering.result()
        except ClientDisconnect:
            raise
        except PunaError as error:
            return await self._fail(error)
        except Exception:
            _log.exception("a request failed")
            return await self._fail(RequestError("the server failed; its log has the cause", 500))
        self._service.metrics.duration.observe(time.monotonic() - self._arrival)
        return 200

    def _reserve(self, places: int) -> None:
        service, more = self._service, places - self._places
        if places > service.max_sequences:
            raise RequestError(f"the request has {places} choices; --max-queue is {service.max_sequences}")
        if service.sequences + more > service.max_sequences:
            raise RequestError(f"the queue of {service.max_sequences} is full; try again later", 503)
        service.sequences += more
        self._places = places

    async def _body(self) -> bytes:
        limit, body = self._service.max_bytes, bytearray()
        too_large = RequestError(f"the request is larger than {limit:,} bytes (--max-request-mib)", 413)
        if int(self._http.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for chunk in self._http.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise RequestError(f"the body did not arrive within {PATIENCE_SECONDS:g} s", 408) from None
        return bytes(body)

    async def _answer(self, body: bytes) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        kind = KINDS[self._http.scope["path"]]
        if len(body) <= _SMALL_BYTES:
            request = parse(kind, decode(body))
        else:
            request = await loop.run_in_executor(service.preparers, lambda: parse(kind, decode(body)))
        self._reserve(request.choices)
        reply = await loop.run_in_executor(service.preparers, self._start, request)
        chat = isinstance(request, ChatRequest)
        head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * request.stream if chat else "text_completion",
            "created": int(time.time()),
            "model": service.responder.defaults.name,
        }
        try:
            with service.stepper.watching(reply) as news:
                if request.stream:
                    await self._stream(reply, head, news)
                else:
                    while not reply.finished:
                        await self._next(news)
                    await self._send_json(200, head | reply.whole())
        finally:
            service.metrics.count(reply)

    def _start(self, request: Request) -> Reply:
        responder = self._service.responder
        try:
            return responder.start(responder.prepare(request))
        finally:
            self._service.stepper.wake()

    async def _next(self, news: asyncio.Event) -> None:
        await news.wait()
        news.clear()
        if self._service.closing:
            raise RequestError("the server is shutting down", 503)

    async def _stream(self, reply: Reply, head: Json, news: asyncio.Event) -> None:
        """The status waits for the first text, so that a request that fails at once gets its own."""
        counts = reply.request.stream_options.include_usage
        head = head | {"usage": None} if counts else head
        while not all(choice.ended for choice in reply.choices):
            await self._next(news)
            if events := [_event(head | {"choices": [delta]}) for delta in reply.deltas()]:
                if not self._streaming:
                    self._streaming = True
                    self._service.metrics.first_event.observe(time.monotonic() - self._arrival)
                    await self._begin(200, {"content-type": "text/event-stream", "cache-control": "no-cache"})
                await self._write(b"".join(events))
        usage = _event(head | {"choices": [], "usage": reply.usage()}) if counts else b""
        await self._write(usage + b"data: [DONE]\n\n", last=True)

    async def _fail(self, error: PunaError) -> int:
        status, body = describe_error(error)
        responder = self._service.responder  # where the model is kept is not the client's business
        path = f"{responder.model.source.path}: "
        body["error"]["message"] = str(error).replace(path, f"{responder.defaults.name}: ")
        if self._streaming:
            await self._write(_event(body), last=True)
        else:
            await self._send_json(status, body)
        return status

    async def _send_json(self, status: int, value: Json) -> None:
        body = to_json(value).encode()
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._begin(status, headers | ({"retry-after": "1"} if status == 503 else {}))
        await self._write(body, last=True)

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._put({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, data: bytes, last: bool = False) -> None:
        """In parts, so that what a slow reader has yet to take stays with its place in the queue."""
        for start in range(0, len(data), _WRITE_BYTES):
            end = start + _WRITE_BYTES
            more = end < len(data) or not last
            await self._put({"type": "http.response.body", "body": data[start:end], "more_body": more})

    async def _put(self, message: Message) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None


def _event(value: Json) -> bytes:
    return f"data: {to_json(value)}\n\n".encode()
