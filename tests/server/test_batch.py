import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from puna import Sampling
from puna.kernels.formats import FORMATS, Tensor
from puna.models.conversion.to_gguf import convert
from puna.models.fingerprint import fingerprint, sampled_fingerprint
from puna.models.gguf_file import read_gguf
from puna.models.source import ModelSource
from puna.server import batch
from puna.server.batch_files import Line, open_output
from puna.server.requests import MAX_BYTES
from puna.server.responder import Defaults, Responder
from tests.server.conftest import start, until
from tests.tiny_model import write_tiny

QUESTION = [{"role": "user", "content": "why"}]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def echoes(count):
    """Requests whose answers are known, whatever shares their steps."""
    return [
        {"custom_id": i, "prompt": "a", "regex": f"{i}x{{{i % 20}}}", "max_tokens": 99} for i in range(count)
    ]


def assert_echoed(path, count):
    got = [(r["line"], r["custom_id"], r["choices"][0]["text"]) for r in records(path)]
    assert got == [(i + 1, i, f"{i}{'x' * (i % 20)}") for i in range(count)]


@pytest.fixture
def job(chatty, tmp_path):
    """The command line, the input and the output."""
    requests, results = tmp_path / "my requests.jsonl", tmp_path / "out.jsonl"
    return ["batch", requests, results, "-m", chatty, "-dev", "none", "-t", "1", "-n", "6"], requests, results


def test_each_line_gets_its_record_in_order(puna, job, alone):
    command, requests, results = job
    wrapped = {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": QUESTION, "n": 2}}
    write_lines(
        requests, [{"prompt": "one", "max_tokens": 30}, {"messages": QUESTION}, {"custom_id": "é"} | wrapped]
    )
    code, out, err = puna(*command, "--temp", 0)
    assert (code, out) == (0, "") and "3 lines" in err

    def greedy(prompt, count):
        return "".join(alone.generate(prompt, max_tokens=count, sampling=Sampling(temperature=0)))

    text, chat, both = records(results)
    assert list(both) == ["line", "key", "custom_id", "choices", "usage"] and both["custom_id"] == "é"
    assert (text["line"], text["choices"][0]["text"]) == (1, greedy("one", 30))
    assert [c["message"]["content"] for c in chat["choices"] + both["choices"]] == [greedy(QUESTION, 6)] * 3


def test_a_bad_line_gets_an_error_and_the_rest_go_on(puna, job):
    command, requests, results = job
    bad = {
        b'{"prompt": ': "not valid JSON",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b"[1]": "JSON object",
        b'{"text": "a"}': "neither messages nor a prompt",
        b'{"custom_id": "\\ud800", "prompt": "a", "top_p": 7}': "from 0 to 1",
        b'{"custom_id": [], "prompt": "a"}': "custom_id",
        b'{"prompt": "a", "stream": true}': "stream",
        b'{"url": "/v1/embeddings", "body": {}}': "url",
        b'{"prompt": "%s"}' % (b"a " * 200): "no room in a context",
        b'{"prompt": "%s"}' % (b"a " * 70): "cache",
        b" " * MAX_BYTES + b'{"prompt": "a"}': "longer than",
    }
    requests.write_bytes(b"".join(line + b'\n{"prompt": "fine"}\n' for line in bad))
    code, _, err = puna(*command, "-c", 150, "--cache-tokens", 64)
    assert code == 0 and "11 of 22 lines failed, the first at line 1: the request is not valid JSON" in err
    got = records(results)
    assert [record["line"] for record in got] == list(range(1, 23))
    assert all(
        words in record["error"]["message"] for record, words in zip(got[::2], bad.values(), strict=True)
    )
    assert got[8]["custom_id"] == "\ud800" and all(record["choices"] for record in got[1::2])


def test_a_job_in_which_all_fails_fails(puna, job):
    command, requests, _ = job
    requests.write_text("question,answer\n")
    assert puna(*command).code == 1


def test_a_file_as_people_save_it(puna, refusal, job):
    command, requests, results = job
    lines = ['{"custom_id": "a\u2028b\x85", "prompt": "é\u2028"}', '{"prompt": "é\u2028"}']
    requests.write_text("\n".join(lines) + "\n", "utf-8")
    puna(*command, "-s", 1)
    clean = records(results)
    assert clean[0]["custom_id"] == "a\u2028b\x85" and clean[0]["choices"] != clean[1]["choices"]
    results.unlink()
    requests.write_text("\r\n".join(lines) + "\r\n \r\n\r\n" + lines[0], "utf-8-sig")
    puna(*command, "-s", 1)
    assert records(results)[:2] == clean and records(results)[2]["line"] == 5
    requests.write_text(lines[0], "utf-16")
    assert "UTF-16" in refusal(*command)


def test_blank_lines_change_no_answer(puna, job):
    command, requests, results = job

    def answers(gap):
        requests.write_text(f'{gap}{{"prompt": "a", "ignore_eos": true}}\n' * 3)
        results.unlink(missing_ok=True)
        puna(*command, "-s", 1)
        return [record["choices"][0]["text"] for record in records(results)]

    assert len(set(clean := answers(""))) == 3 and answers("\n \n") == clean


def test_a_table_as_programs_export_it(puna, refusal, job):
    command, requests, results = job
    rows = [{"prompt": "a", "max_tokens": 3.0, "seed": 1.0, "top_k": None, "ignore_eos": True}]
    for indent in (None, 2):
        requests.write_text(json.dumps(rows, indent=indent), "utf-8-sig")
        assert "one JSON array" in refusal(*command) and not results.exists()
    write_lines(requests, [])
    assert "has no requests" in puna(*command).err
    write_lines(requests, [*rows, {"prompt": "a", "max_tokens": 3.5}])
    puna(*command)
    whole, broken = records(results)
    assert whole["usage"]["completion_tokens"] == 3 and broken["error"]["param"] == "max_tokens"


def test_it_resumes_from_any_cut_and_after_lines_are_added(puna, job):
    command, requests, results = job
    write_lines(requests, echoes(3))
    puna(*command)
    whole = results.read_bytes()
    first = whole.index(b"\n") + 1
    for size in (1, first - 1, first, first + 20, len(whole) - 9, len(whole)):
        results.write_bytes(whole[:size])
        assert puna(*command, "-ub", 64).code == 0
        assert_echoed(results, 3)
    write_lines(requests, echoes(5))
    assert "3 records already" in puna(*command).err
    assert_echoed(results, 5)


def test_it_refuses_what_would_mix_or_lose_data(puna, refusal, job, tmp_path):
    command, requests, results = job
    write_lines(requests, echoes(3))
    puna(*command)
    whole = results.read_bytes()

    def refused(*words, content=whole[:-5]):
        results.write_bytes(content)
        before = requests.read_bytes()
        line = refusal(*words)
        assert (results.read_bytes(), requests.read_bytes()) == (content, before)
        return line

    other = write_tiny(tmp_path / "other.gguf", formats=("Q8_0",))
    for change in (("--temp", 0), ("-n", 7), ("-ctk", "q8_0"), ("-r", "x"), ("-m", other), ("--lora", other)):
        assert "another model or other settings" in refused(*command, *change)
    for content in (b"notes", b"\n", b'{"line": 1}\n', whole + b"notes"):
        assert "something other than a record" in refused(*command, content=content)
    assert "line 1 is damaged" in refused(*command, content=whole[:60] + b"\n")
    os.link(requests, tmp_path / "alias")
    assert "both the input and the output" in refused("batch", requests, tmp_path / "alias", *command[3:])
    assert "not a regular file" in refused("batch", requests, tmp_path, *command[3:])
    with requests.open("rb") as file, open_output(results, file):
        assert "another job" in refused(*command)
    for lines in (echoes(2), echoes(4)[1:], [*echoes(1), {"prompt": "b"}, *echoes(3)[2:]]):
        write_lines(requests, lines)
        assert "another input" in refused(*command)


def test_a_model_may_move_but_not_change_in_any_tensor(puna, refusal, job, chatty, tmp_path):
    command, requests, _ = job
    write_lines(requests, echoes(1))
    puna(*command)
    source, other = read_gguf(chatty), tmp_path / "other.gguf"
    for name in "token_embd.weight", "blk.0.attn_q.weight", "output_norm.weight":
        data = source.tensors[name].data.copy()
        data[len(data) // 30] ^= 1  # in a matrix, between the first two runs that 0.2.0 sampled
        tensors = {**source.tensors, name: replace(source.tensors[name], data=data)}
        convert(replace(source, tensors=tensors), other, None)
        assert "another model" in refusal(*command, "-m", other)
    convert(replace(source, metadata={**source.metadata, "llama.rope.freq_base": 99.0}), other, None)
    assert "another model" in refusal(*command, "-m", other)
    other.write_bytes(chatty.read_bytes())
    assert puna(*command, "-m", other).code == 0


def test_it_resumes_the_output_of_release_0_2_0(puna, refusal, job, monkeypatch):
    command, requests, results = job
    write_lines(requests, echoes(2))
    with monkeypatch.context() as released:
        released.setattr("puna.models.fingerprint.fingerprint", sampled_fingerprint)
        puna(*command)
    assert "other settings" in refusal(*command, "-n", 7)
    for count in (3, 4):
        write_lines(requests, echoes(count))
        assert puna(*command).code == 0
        assert_echoed(results, count)
    assert len({record["key"][:8] for record in records(results)}) == 2


def test_the_keys_in_stored_records_stay_the_same(puna, job, monkeypatch):
    """A change here means that the jobs which users have begun no longer resume."""
    command, requests, results = job
    weights = Tensor(FORMATS["F32"], (64, 64), np.arange(4096, dtype=np.float32).view(np.uint8))
    source = ModelSource(Path("model.gguf"), {"layers": np.uint32(1), "words": ["é"]}, {"weights": weights})
    assert (sampled_fingerprint(source)[:8], fingerprint(source)[:8]) == ("7eeb9e01", "66b8bcd4")
    monkeypatch.setattr("puna.models.fingerprint.fingerprint", lambda _: "model")
    write_lines(requests, [{"prompt": "a"}])
    puna(*command, "--temp", 0, "-r", "x", "--regex", "a+")
    assert records(results)[0]["key"] == "88338cbe-b4199e33255d"


def test_lines_share_their_prefix_and_a_job_repeats(puna, job):
    command, requests, results = job
    write_lines(requests, [{"prompt": [*range(200), i], "logprobs": 1} for i in range(70)])
    puna(*command, "-s", 5)
    first = results.read_bytes()
    assert all(r["usage"]["prompt_tokens_details"]["cached_tokens"] >= 192 for r in records(results)[1:])
    results.unlink()
    puna(*command, "-s", 5)
    assert results.read_bytes() == first


def test_one_slow_line_does_not_draw_the_input_into_memory(alone, monkeypatch):
    monkeypatch.setattr(batch, "HELD_BYTES", 10_000)
    slow = Line(1, 0, b'{"prompt": "a", "max_tokens": 200, "ignore_eos": true}')
    lines = iter([slow, *(Line(number, number - 1, b"bad") for number in range(2, 2000))])
    steps = batch.answer_lines(Responder(alone, Defaults("tiny")), "0" * 8, lines)
    first = next(filter(None, steps))
    assert len(first) < 200 and len(first) + sum(map(len, steps)) == 1999


def test_a_killed_job_resumes_with_nothing_lost_or_doubled(puna, job):
    command, requests, results = job
    write_lines(requests, echoes(150))
    with start(*command, "-np", 1) as process:
        until(lambda: (results.exists() and results.stat().st_size) or process.poll() is not None)
        process.kill()
    kept = results.read_bytes()
    assert kept.count(b"\n") < 150 and puna(*command).code == 0
    assert results.read_bytes().startswith(kept[: kept.rfind(b"\n")])
    assert_echoed(results, 150)


def start_on_ray(*words):
    env = os.environ | {"RAY_ADDRESS": "local", "RAY_AUTH_TOKEN": secrets.token_hex()}
    return start(*words, "--ray", env=env, stdout=subprocess.PIPE)


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                yield child, Path(f"/proc/{child}/cmdline").read_text()
                yield from descendants(child)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_on_ray_a_job_resumes_and_outlives_a_worker(puna, job):
    command, requests, results = job
    write_lines(requests, echoes(7))
    puna(*command)
    done = results.stat().st_size
    write_lines(requests, echoes(300))
    with start_on_ray(*command, "-np", 1) as process:
        try:
            until(lambda: results.stat().st_size > done or process.poll() is not None)
            family = dict(descendants(process.pid))
            [worker] = [pid for pid, title in family.items() if "_Engine" in title]
            os.kill(worker, signal.SIGKILL)
            assert results.read_bytes().count(b"\n") < 300
            assert not any("dashboard.py" in title for title in family.values())
            out, notes = process.communicate(timeout=300)
            assert (process.returncode, out) == (0, ""), notes
            assert "DeprecationWarning" not in notes
        finally:
            process.send_signal(signal.SIGINT)
    assert_echoed(results, 300)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_on_ray_workers_that_keep_dying_end_the_job(puna, job, chatty):
    command, requests, results = job
    write_lines(requests, echoes(3))
    puna(*command)
    write_lines(requests, [*echoes(3), {"prompt": "a", "max_tokens": 1 << 19, "ignore_eos": True}])

    killed = []

    def killed_one():
        for pid, title in descendants(process.pid):
            with suppress(OSError):
                loaded = "_Engine" in title and str(chatty) in Path(f"/proc/{pid}/maps").read_text()
                if loaded and pid not in killed:
                    os.kill(pid, signal.SIGKILL)
                    killed.append(pid)
                    return True
        return False

    with start_on_ray(*command) as process:
        try:
            while process.poll() is None:
                until(lambda: killed_one() or process.poll() is not None)
                assert len(killed) <= 4
        finally:
            process.send_signal(signal.SIGINT)
        assert process.returncode == 1 and "workers keep dying" in process.stderr.read().splitlines()[-1]
    assert_echoed(results, 3)


@pytest.mark.parametrize(("words", "module", "extra"), [(["--ray"], "cluster", "ray"), ([], "app", "serve")])
def test_a_missing_extra_is_named(refusal, job, monkeypatch, words, module, extra):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.delattr(f"puna.server.{module}", raising=False)
    monkeypatch.setitem(sys.modules, f"puna.server.{module}", None)
    assert f"`{extra}` extra" in refusal(*([*job[0], *words] if words else ["serve"]))


def test_a_batch_needs_neither_extra():
    blocked = (
        "sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client', 'ray']))"
    )
    subprocess.run([sys.executable, "-c", f"import sys; {blocked}; import puna.server.batch"], check=True)
