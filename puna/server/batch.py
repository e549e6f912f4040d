"""Answers lines of JSON, many at once, and gives their records in the order of the lines."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from puna.engine.settings import reseeded
from puna.errors import PunaError
from puna.server.batch_files import Line, record
from puna.server.replies import Json, Reply, describe_error
from puna.server.requests import (
    KINDS,
    MAX_BYTES,
    MAX_CHOICES,
    ChatRequest,
    Request,
    RequestError,
    TextRequest,
    decode,
    parse,
)
from puna.server.responder import Prepared, Responder

WAITING = 32
"""How many sequences stand ready to join a step, and how many lines are tokenized beyond those."""
HELD_BYTES = 64 << 20
"""No line starts while the records that wait for an earlier one take more than this."""


@dataclass(eq=False)
class _Item:
    line: Line
    fields: Json = field(default_factory=dict)
    work: Prepared | Reply | None = None


def answer_lines(
    responder: Responder, settings: str, lines: Iterator[Line]
) -> Generator[list[bytes], None, None]:
    """Yields after every step, with the records that are now due.

    A line joins at the same step however long it took to tokenize, so that a job repeats bit for bit.
    """
    model = responder.model
    coming: deque[Future[_Item]] = deque()
    order: deque[int] = deque()
    started: list[_Item] = []
    held: dict[int, bytes] = {}
    held_bytes = 0
    with ThreadPoolExecutor(1, "prepare") as preparer:
        while True:
            coming += [preparer.submit(_prepare, responder, x) for x in islice(lines, WAITING - len(coming))]
            if not coming and not order:
                return
            room = WAITING - model.occupancy.waiting
            while coming and room > 0 and held_bytes <= HELD_BYTES:
                started.append(item := coming.popleft().result())
                room -= item.work.request.choices if item.work else 0
                order.append(item.line.number)
                _advance(responder, item)
            model.step()
            for item in started:
                _advance(responder, item)
                if item.work is None:
                    held[item.line.number] = text = record(settings, item.line, item.fields)
                    held_bytes += len(text)
            started = [item for item in started if item.work is not None]
            due = []
            while order and order[0] in held:
                due.append(held.pop(order.popleft()))
            held_bytes -= sum(map(len, due))
            yield due


def _prepare(responder: Responder, line: Line) -> _Item:
    item = _Item(line)
    try:
        request = _request(line, item.fields)
        # Under one --seed, lines still draw different numbers.
        own = reseeded(responder.defaults.sampling, MAX_CHOICES * line.ordinal)
        request.sampling.setdefault("seed", own.seed)
        item.work = responder.prepare(request)
    except PunaError as error:
        item.fields |= describe_error(error)[1]
    return item


def _request(line: Line, fields: Json) -> Request:
    """The line is a request's body, or wraps one as in OpenAI's batch files. Its id goes into `fields`."""
    if len(line.text) > MAX_BYTES:
        raise RequestError(f"the line is longer than {MAX_BYTES:,} bytes")
    body = decode(line.text)
    if (label := body.pop("custom_id", None)) is not None:
        if type(label) not in (str, int):
            raise RequestError("custom_id should be a string or a whole number", param="custom_id")
        fields["custom_id"] = label
    kind = ChatRequest if "messages" in body else TextRequest if "prompt" in body else None
    if "body" in body:
        url, method, inner = body.pop("url", None), body.pop("method", "POST"), body.pop("body")
        if body or method != "POST" or not isinstance(inner, dict) or url not in list(KINDS):
            urls = " or ".join(KINDS)
            raise RequestError(f"a line with a body may have only custom_id, method POST and url {urls}")
        request = parse(KINDS[url], inner)
    elif kind:
        request = parse(kind, body)
    else:
        raise RequestError("the line has neither messages nor a prompt")
    if request.stream:
        raise RequestError("stream is not supported in a batch", param="stream")
    return request


def _advance(responder: Responder, item: _Item) -> None:
    """Start it, or end it if it has finished."""
    work = item.work
    try:
        if isinstance(work, Prepared):
            item.work = responder.start(work)
        elif work and work.finished:
            item.fields |= work.whole()
            item.work = None
    except PunaError as error:
        item.fields |= describe_error(error)[1]
        item.work = None
        if isinstance(work, Reply):
            work.close()
