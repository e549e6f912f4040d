"""The server under many clients, and under careless ones."""

import asyncio
import json
import socket
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from puna.server import app, exchange
from tests.server.conftest import serving, until, until_idle
from tests.tiny_model import all_logits, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

ENDLESS = {"prompt": "a", "ignore_eos": True}


def send(address, body=None, path="/v1/completions", **headers):
    """The connection, with its response unread."""
    connection = HTTPConnection(*address, timeout=120)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers)
    return closing(connection)


def fetch(*args, **headers):
    with send(*args, **headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(address, name, **labels):
    families = text_string_to_metric_families(fetch(address, path="/metrics")[1])
    return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == (name, labels))


@contextmanager
def pausing_at(model, length):
    """The model waits while an open sequence is this long, so that it cannot outrun a slow client."""
    step, running = model.step, model._engine._scheduler.running

    def held_back():
        if any(len(request.tokens) >= length and not request.finish for request in running):
            time.sleep(0.001)
            return []
        return step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "step", held_back)
        yield


@pytest.mark.parametrize("cache_tokens", [None, 640], ids=["room", "shortage"])
def test_64_clients_get_their_own_answers_while_some_leave(chatty, alone, cache_tokens):
    common = random_tokens(70, seed=99)
    prompts = [common * (i % 2) + random_tokens(30 + i, seed=i) for i in range(64)]

    async def ask(client, index):
        asked = {"model": "tiny", "prompt": prompts[index], "logprobs": 0, "seed": index}
        asked["extra_body"] = {"regex": "[a-z]*", "ignore_eos": True}
        if index % 8 == 3:  # leaves in the middle of a stream
            async with await client.completions.create(stream=True, **asked) as stream:
                await anext(stream)
        elif index % 8 == 6:  # gives up waiting
            with pytest.raises(openai.APITimeoutError):
                await client.completions.create(timeout=0.2, **asked | {"n": 4})
        elif index % 4:
            return (await client.completions.create(max_tokens=40, **asked)).choices
        else:
            return [
                c.choices[0]
                async for c in await client.completions.create(max_tokens=40, stream=True, **asked)
            ]
        return None

    async def crowd(url):
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            return await asyncio.gather(*(ask(client, index) for index in range(64)))

    with serving(chatty, cache_tokens=cache_tokens) as served, pausing_at(served.model, 400):
        answers = asyncio.run(crowd(served.client.base_url))
        until_idle(served.model)
        until(lambda: metric(served.address, "puna_cache_pages_held") == 0)
        assert metric(served.address, "puna_requests_total", status="200") >= 48
        assert (served.model._engine._scheduler.preemptions > 0) == bool(cache_tokens)
    ids = {
        alone.tokenizer.piece(token).decode(errors="ignore"): token for token in range(alone.tokenizer.size)
    }
    for prompt, parts in zip(prompts, answers, strict=True):
        if parts:
            tokens = [ids[token] for part in parts for token in part.logprobs.tokens]
            logits = all_logits(alone.runner, prompt + tokens[:-1], 512)[-40:]
            wanted = logits[range(40), tokens] - np.logaddexp.reduce(logits, axis=1)
            got = [logprob for part in parts for logprob in part.logprobs.token_logprobs]
            assert got == pytest.approx(wanted, abs=5e-3)
    assert sum(map(bool, answers)) == 48


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages(served, stream):
    before = metric(served.address, "puna_requests_total", status="499")
    with send(served.address, ENDLESS | {"stream": stream}):
        until(lambda: metric(served.address, "puna_cache_pages_held"))
    until_idle(served.model)
    assert metric(served.address, "puna_requests_total", status="499") == before + 1


def test_a_reader_that_stops_reading_is_dropped(served, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.3)
    before = metric(served.address, "puna_requests_total", status="499")
    with send(served.address, ENDLESS | {"stream": True, "logprobs": 20, "n": 16}) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        until(lambda: metric(served.address, "puna_requests_total", status="499") == before + 1)
        until_idle(served.model)


def test_a_body_that_never_ends_times_out(served, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.1)
    assert fetch(served.address, b"{", **{"Content-Length": "9"})[0] == 408


def test_the_queue_and_the_size_have_bounds(chatty):
    short = {"prompt": "a", "max_tokens": 1}
    with serving(chatty, max_sequences=3, max_bytes=1000) as served:
        with ExitStack() as open_requests:
            open_requests.enter_context(send(served.address, ENDLESS | {"n": 2}))
            until(lambda: metric(served.address, "puna_sequences_running") == 2)
            assert [fetch(served.address, short | {"n": n})[0] for n in (1, 2, 4)] == [200, 503, 400]
            open_requests.enter_context(send(served.address, ENDLESS))
            until(lambda: metric(served.address, "puna_sequences_running") == 3)
            status, text = fetch(served.address, short)
            assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")
            assert fetch(served.address, path="/health") == (200, '{"status":"ok"}')
        until_idle(served.model)
        body = json.dumps(short | {"n": 3}).encode()
        for size, status in ((1000, 200), (1001, 413)):
            padded = body.ljust(size)
            assert fetch(served.address, padded)[0] == status
            assert fetch(served.address, iter([padded[:600], padded[600:]]))[0] == status


def test_a_request_that_outgrows_the_cache_fails_alone(chatty):
    with serving(chatty, cache_tokens=256) as served:
        create = partial(served.client.completions.create, model="tiny", extra_body={"ignore_eos": True})
        with pausing_at(served.model, 100):  # until its stream has begun
            growing = create(prompt="a", stream=True)
        with pytest.raises(openai.BadRequestError, match="cache"):
            create(prompt=random_tokens(300), stream=True)
        assert create(prompt="b", max_tokens=100).usage.completion_tokens == 100
        with pytest.raises(openai.APIError, match="cache"):
            list(growing)
        until_idle(served.model)


def test_a_bug_in_one_request_is_a_500_for_it_alone(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.model, "encode", lambda *_: 1 / 0)
        status, text = fetch(served.address, {"prompt": "a"})
    assert status == 500 and "division" not in text
    assert fetch(served.address, {"prompt": "a", "max_tokens": 1})[0] == 200


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_of_the_device_stops_the_server(chatty, monkeypatch):
    with serving(chatty) as served:
        monkeypatch.setattr(served.model, "step", lambda: 1 / 0)
        assert fetch(served.address, ENDLESS)[0] == 503
        assert served.server.should_exit


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b"\xff",
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "\\ud800"}',
        b'{"\\ud800": 1}',
        b"[" * 99999,
    ],
    ids=lambda body: str(body[:30]),
)
def test_a_malformed_body_is_a_400(served, body):
    status, text = fetch(served.address, body)
    assert (status, json.loads(text)["error"].keys()) == (400, {"message", "type", "param", "code"})


def test_web_pages_cannot_use_a_server_without_a_key(served):
    body = {"prompt": "a", "max_tokens": 1}
    for headers in ({"Origin": "https://site.test"}, {"Origin": "null"}, {"Host": "127.0.0.1.site.test"}):
        assert fetch(served.address, body, **headers)[0] == 403
        assert fetch(served.address, path="/v1/models", **headers)[0] == 403
    assert fetch(served.address, body, Host="localhost:8080")[0] == 200


def test_a_key_guards_all_but_health(chatty):
    with serving(chatty, keys=["first", "second"]) as served:
        for body, path in (
            (None, "/metrics"),
            (None, "/v1/models"),
            ({"prompt": "a", "n_predict": 1}, "/v1/completions"),
        ):
            tries = ("", "Bearer ", "Bearer firs", "Basic first", "Bearer \xe9", "Bearer second")
            statuses = [
                fetch(served.address, body, path, Authorization=word, Host="a.test")[0] for word in tries
            ]
            assert statuses == [401] * 5 + [200]
        assert fetch(served.address, path="/health")[0] == 200
        with pytest.raises(openai.AuthenticationError):
            served.client.models.list()


def test_metrics_count_tokens(served):
    names = [
        f"puna_{name}" for name in ("prompt_tokens_total", "generated_tokens_total", "request_seconds_count")
    ]
    before = [metric(served.address, name) for name in names]
    fetch(served.address, {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True})
    assert [metric(served.address, name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 1]


def test_requests_that_outlast_the_grace_are_told_so(chatty, monkeypatch):
    monkeypatch.setattr(app, "GRACE_SECONDS", 0.2)
    with (
        serving(chatty) as served,
        send(served.address, ENDLESS) as whole,
        send(served.address, ENDLESS | {"stream": True}) as streamed,
    ):
        stream = streamed.getresponse()
        until(lambda: served.server._completions.stepper.occupancy.running == 2)
        served.server.should_exit = True
        assert b"the server is shutting down" in stream.read().splitlines()[-2]
        refused = whole.getresponse()
        assert refused.status == 503 and b"the server is shutting down" in refused.read()
