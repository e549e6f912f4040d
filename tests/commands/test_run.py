import io
import json
import math
import re
import sys

import pytest

import puna as api
from puna.commands import terminal
from puna.engine.answer import Piece
from tests.models.files import random_values
from tests.models.test_lora import write_adapter
from tests.tiny_model import write_tiny

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
FIXED = ("-n", 12, "-s", 5, "--ignore-eos")


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return write_tiny(
        tmp_path_factory.mktemp("chat") / "c.gguf", metadata={"tokenizer.chat_template": TEMPLATE}
    )


def give_stdin(monkeypatch, content, terminal=False):
    stream = io.TextIOWrapper(io.BytesIO(content))
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stream)


def test_only_the_answer_goes_to_standard_output(puna, tiny):
    flags = ("--temp", 1.5, "--top-k", 100, "--top-p", 0.6, "--min-p", 0.2)
    code, out, err = puna("run", "-m", tiny, "-p", r"a\nb", *FIXED, *flags)
    with api.load(tiny, device="none") as model:
        sampling = api.Sampling(1.5, 100, 0.6, 0.2, seed=5, ignore_eos=True)
        assert (code, out) == (0, "".join(model.generate("a\nb", max_tokens=12, sampling=sampling)))
    assert err.startswith("tiny.gguf on CPU (")
    rate = r"[\d,.]+ t/s"
    summary = rf"load [\d.]+ s \| prompt 4 tokens, {rate} \| generation 12 tokens, {rate} \| seed 5\n"
    assert re.search(f"Stopped: -n 12 reached\n{summary}$", err)


def test_the_seed_that_is_shown_repeats_the_answer(puna, tiny):
    first = puna("run", "-m", tiny, "-p", "a", "-n", 12)
    assert puna("run", "-m", tiny, "-p", "a", "-n", 12, "-s", first.err.split()[-1]).out == first.out


def test_the_template_is_used_unless_refused(puna, chatty):
    def answer(*flags):
        return puna("run", "-m", chatty, *FIXED, *flags).out

    spelled_out = answer("-no-cnv", "-p", "<system>be brief<user>hi<assistant>")
    assert answer("-sys", "be brief", "-p", "hi") == spelled_out != answer("-no-cnv", "-p", "hi")


def test_every_sampling_flag_reaches_the_model(puna, tiny, monkeypatch):
    seen, generate = [], api.Model.generate
    monkeypatch.setattr(
        api.Model, "generate", lambda *a, **k: seen.append(k["sampling"]) or generate(*a, **k)
    )
    flags = r"""--typical 0.9 --top-nsigma 2 --xtc-probability 0.3 --xtc-threshold 0.2 --repeat-penalty 1.1
        --repeat-last-n -1 --presence-penalty 0.4 --frequency-penalty 0.5 --dry-multiplier 0.6 --dry-base 1.5
        --dry-allowed-length 3 --dry-penalty-last-n 7 --dry-sequence-breaker \n -l 5+1 -l 5+.5 -l 6-inf"""
    assert puna("run", "-m", tiny, "-p", "a", "-n", 0, "-s", -1, *flags.split()).code == 0
    assert puna("run", "-m", tiny, "-p", "a", "-n", 0, "--dry-sequence-breaker", "none").code == 0
    given = (0.9, 2, 0.3, 0.2, 1.1, -1, 0.4, 0.5, 0.6, 1.5, 3, 7, ["\n"], {5: 1.5, 6: -math.inf})
    assert seen == [api.Sampling(*[None] * 5, False, *given), api.Sampling(dry_sequence_breakers=[])]


def test_constraints(puna, chatty, tmp_path):
    (tmp_path / "g").write_bytes(b'\xef\xbb\xbfroot ::= "\\"" word "\\""\r\nword ::= "yes"\r\n')
    (tmp_path / "s").write_text(schema := '{"const": "yes"}')
    ways = {"-j": schema, "-jf": tmp_path / "s", "--grammar-file": tmp_path / "g", "--regex": '"yes"'}
    for way in ways.items():
        assert json.loads(puna("run", "-m", chatty, "-p", "a", "-s", 1, *way).out) == "yes"


def test_log_probabilities_are_json_lines(puna, tiny):
    common = ("run", "-m", tiny, "-p", "a", "--temp", 0, "--regex", "[a-z]{9}")
    records = [json.loads(line) for line in puna(*common, "--logprobs", 2).out.splitlines()]
    assert "".join(record["token"] for record in records) == puna(*common).out
    for record in records:
        best, second = (entry["logprob"] for entry in record["top_logprobs"])
        assert 0 > best >= max(second, record["logprob"])


def test_speculation_flags(puna, tiny):
    common = ("run", "-m", tiny, "-p", "a", "-n", 40, "-l", "100+99")
    drafted, plain = puna(*common, "--spec-type", "ngram-mod"), puna(*common, "--spec-default", "--draft", 0)
    assert (drafted.out, "accepted" in drafted.err, "accepted" in plain.err) == (plain.out, True, False)
    assert "needs the model's vocabulary" in puna(*common, "-md", "random:llama-8b:Q4_0").err


def test_adapters(puna, tiny, tmp_path):
    tensors = {"output.weight.lora_a": random_values(4, 256), "output.weight.lora_b": random_values(515, 4)}
    path, comma = (write_adapter(tmp_path / name, "llama", tensors) for name in ("a.gguf", "b,c.gguf"))

    def answer(*flags):
        return puna("run", "-m", tiny, "-p", "a", *FIXED, "--temp", 0, *flags).out

    assert answer() != answer("--lora", comma) == answer("--lora-scaled", f"{path}:0.5,{path}:0.5") != ""


def test_a_template_and_its_variables_from_flags(puna, tiny, tmp_path):
    (tmp_path / "t").write_bytes(
        b"\xef\xbb\xbf{{ messages[0].content }} {{ enable_thinking }}{{ x }}\r\n\r\n"
    )
    flags = (
        "--chat-template-file",
        tmp_path / "t",
        "-rea",
        "off",
        "--chat-template-kwargs",
        '{"x": 1, "y": 2}',
    )
    _, out, err = puna("run", "-m", tiny, *FIXED, "-p", "hi", *flags)
    assert out == puna("run", "-m", tiny, *FIXED, "-p", r"hi False1\n").out
    assert "template has no y" in err


def test_reasoning_goes_to_standard_error(puna, tiny, monkeypatch):
    def run(*flags):
        pieces = iter(["Hm\x1b[2J.</th", "ink>\n\nYes."])
        monkeypatch.setattr(api.Generation, "take", lambda _: Piece(next(pieces, ""), []))
        return puna("run", "-m", tiny, "--chat-template", TEMPLATE + "<think>", "-p", "a", *FIXED, *flags)

    _, out, err = run()
    assert (out, "[Thinking]\nHm\\x1b[2J.\n" in err) == ("Yes.", True)
    assert run("--reasoning-format", "none").out == "Hm\x1b[2J.</think>\n\nYes."


def test_a_broken_template_does_not_stop_raw_text(puna, refusal, tmp_path):
    path = write_tiny(tmp_path / "broken.gguf", metadata={"tokenizer.chat_template": "{% if %}"})
    assert "chat template failed" in refusal("run", "-m", path, "-p", "a")
    assert puna("run", "-m", path, "-p", "a", "-no-cnv", *FIXED).out


def test_a_prompt_from_a_file_or_a_pipe(puna, tiny, tmp_path, monkeypatch):
    saved = b"\xef\xbb\xbfone\r\ntwo\r\n"
    (tmp_path / "p.txt").write_bytes(saved)
    give_stdin(monkeypatch, saved)
    ways = (["-p", "one\ntwo"], ["-f", tmp_path / "p.txt"], [])
    [answer] = {puna("run", "-m", tiny, *FIXED, *way).out for way in ways}
    assert answer


@pytest.mark.parametrize("terminal", [True, False])
def test_without_a_prompt_it_says_how_to_give_one(refusal, monkeypatch, terminal):
    give_stdin(monkeypatch, b"typed" * terminal, terminal)
    assert "puna run -p" in refusal("run")


def test_a_stop_string_ends_the_answer(puna, tiny):
    whole = puna("run", "-m", tiny, "-p", "a", *FIXED).out
    stop = re.findall("[a-z]{2}", whole)[1]
    stopped = puna("run", "-m", tiny, "-p", "a", *FIXED, "-r", "never", "-r", stop)
    assert (stopped.out, "Stopped" in stopped.err) == (whole[: whole.index(stop)], False)


def test_a_full_context_is_reported(puna, tiny):
    code, _, err = puna("run", "-m", tiny, "-p", "a", "-c", 9, "-n", -2, "--ignore-eos")
    assert (code, "the context of 9 tokens is full" in err, "generation 7 tokens" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "!" * 399, "-c", 256], "400 tokens, which leaves no room in a context of 256"),
        (["-cnv"], "no chat template"),
        (["-sys", "be brief"], "system message needs a chat template"),
        (["-ngl", "most"], "-ngl takes"),
        (["-dev", "tpu"], "unknown device 'tpu'"),
        (["-fa", "off"], "-fa off is not supported"),
        (["-ctk", "q5_1"], "cache type 'q5_1' is not supported"),
        (["--top-p", 2], "top-p"),
        (["-ub", 0], "-ub"),
        (["-t", 5000], "threads"),
        (["-r", ""], "stop string"),
        (["-p", "\udcff"], "not UTF-8"),
        (["-l", "5=1"], "-l takes a token id"),
        (["-j", "{}", "--regex", "a"], "only one of"),
        (["-j", "{"], "JSON"),
        (["--grammar-file", "missing.gbnf"], "missing.gbnf: No such file"),
        (["--chat-template", "llama3"], "not a Jinja chat template"),
        (["--chat-template-kwargs", "[]"], "takes a JSON object"),
        (["-rea", "maybe"], "-rea"),
        (["--spec-type", "eagle3"], "--spec-type eagle3 is not supported"),
        (["--spec-type", "draft"], "needs a draft model"),
        (["--lora-scaled", "a.gguf"], "takes FILE:SCALE"),
        (["--lora", "a.gguf,b.gguf"], "a.gguf: no such file"),
        (["--quantize", "Q9"], "'Q9'"),
    ],
)
def test_refusals(refusal, tiny, flags, message):
    assert message in refusal("run", "-m", tiny, "-p", "a", *flags)


def test_a_cut_or_foreign_file(refusal, tiny, tmp_path):
    for content, message in (tiny.read_bytes()[:100_000], "incomplete"), (b"<html>" * 9, "not a GGUF"):
        (tmp_path / "m.gguf").write_bytes(content)
        assert message in refusal("run", "-m", tmp_path / "m.gguf", "-p", "a")


def test_ids_outside_the_vocabulary_are_refused_before_the_weights_load(refusal, tiny, tmp_path, monkeypatch):
    monkeypatch.delattr("puna.engine.model.place")
    path = write_tiny(tmp_path / "m.gguf", metadata={"tokenizer.ggml.eos_token_id": 515})
    assert "eos_token_id should be a whole number from 0 to 514" in refusal("run", "-m", path, "-p", "a")
    for command in ["run", "-p", "a"], ["serve", "--port", 0]:
        assert "names token 515" in refusal(*command, "-m", tiny, "-l", "515+1")


def test_a_script_that_asks_for_a_chat_gets_one_answer(puna, chatty, monkeypatch):
    give_stdin(monkeypatch, b"")
    once, chatting = (puna("run", "-m", chatty, "-p", "hi", *FIXED, *flags) for flags in ([], ["-cnv"]))
    assert chatting[:2] == once[:2] and once.out


@pytest.mark.parametrize(
    ("on_terminal", "shown"), [(True, "a\\x1b[2J\\x9b\\x07\n\tb"), (False, "a\x1b[2J\x9b\x07\r\n\tb")]
)
def test_a_model_cannot_drive_the_terminal(capsys, monkeypatch, on_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: on_terminal)
    terminal.show("a\x1b[2J\x9b\x07\r\n\tb")
    assert capsys.readouterr().out == shown
