import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import puna
from tests.engine.backends import Watched
from tests.tiny_model import model_for, tiny_source, write_tiny

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
BOS, END = 513, 514


@pytest.fixture(scope="module")
def model(backend):
    return model_for(tiny_source(), Watched(backend))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1, 515], {}, "token id 515 is outside the model's vocabulary of 515"),
        ([-1], {}, "token id -1"),
        ([1] * 400, {"context": 256}, "has 400 tokens.* context of 256"),
        ([1] * 1024, {}, "has 1024 tokens.* context of 1024"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 2.5}, "max_tokens"),
        (b"a", {}, "the prompt should be"),
        (["a", "b"], {}, "the prompt should be"),
        ({"role": "user", "content": "a"}, {}, "the prompt should be"),
        ("a", {"sampling": {"temperature": 0}}, "puna.Sampling"),
        ("a", {"constraint": {"type": "object"}}, "puna.Constraint"),
        ("a", {"stop": [""]}, "stop string cannot be empty"),
        ([{"role": "user", "content": "a"}], {}, "no chat template"),
    ],
)
def test_bad_requests_never_reach_the_device(model, prompt, settings, message):
    model.runner.backend.steps.clear()
    with pytest.raises(puna.PunaError, match=message):
        model.generate(prompt, **settings)
    assert not model.runner.backend.steps


@pytest.mark.parametrize(("settings", "count"), [({"context": 8}, 5), ({"max_tokens": 0}, 0)])
def test_limits_on_length(model, settings, count):
    generation = model.generate(np.array([1, 2, 3]), sampling=puna.Sampling(ignore_eos=True), **settings)
    list(generation)
    assert (len(generation.tokens), generation.finish_reason) == (count, "length")


def test_a_raw_prompt_has_one_bos(model):
    assert model.encode("a") == model.encode("<|begin_of_text|>a") == [BOS, 64]


def test_a_closed_model_leaves_nothing_to_the_garbage_collector(tmp_path, request):
    path = write_tiny(tmp_path / "tiny.gguf", metadata={"tokenizer.chat_template": TEMPLATE})
    gc.disable()
    request.addfinalizer(gc.enable)
    threads = set(threading.enumerate())
    with puna.load(path, device="none", threads=2, lookup=True) as model:
        settings = {"sampling": puna.Sampling(dry_multiplier=1), "constraint": puna.Constraint.regex("a+")}
        assert "".join(model.generate([{"role": "user", "content": "a"}], max_tokens=3, **settings))
        worker = model.template._worker._process
    assert worker.poll() is not None and set(threading.enumerate()) <= threads
    large = [weakref.ref(each) for each in (model, model.source, model.tokenizer)]
    del model
    assert [each() for each in large] == [None] * 3


def test_a_file_is_loaded_asked_and_closed(tmp_path):
    path = write_tiny(tmp_path / "tiny.gguf", metadata={"tokenizer.chat_template": TEMPLATE})
    with puna.load(path, device="none", threads=1) as model:
        messages = [{"role": "user", "content": "<|end_of_text|>"}]
        tokens = model.encode(messages)
        assert (tokens.count(BOS), tokens.count(END)) == (1, 1)
        settings = {"max_tokens": 8, "sampling": puna.Sampling(seed=1)}
        assert (
            "".join(model.generate(messages, **settings)) == "".join(model.generate(tokens, **settings)) != ""
        )
    with pytest.raises(puna.PunaError, match="closed"):
        next(model.generate("a"))


def test_importing_puna_and_its_commands_loads_nothing_heavy():
    code = "import sys, puna.cli; print(*{'numpy', 'gguf', 'rich', 'tokenizers', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
    assert all(getattr(puna, name).__name__ == name for name in puna.__all__)


def test_a_model_larger_than_memory_runs_from_its_file_and_says_so(tmp_path, monkeypatch):
    path = write_tiny(tmp_path / "tiny.gguf")

    def answer(notes):
        with puna.load(path, device="none", notify=notes.append) as model:
            generation = model.generate([1, 2, 3], max_tokens=8, sampling=puna.Sampling(seed=1))
            return list(generation), generation.tokens

    roomy, tight = [], []
    expected = answer(roomy)
    monkeypatch.setattr("puna.kernels.cpu.host.available_bytes", lambda: 2 << 20)
    assert answer(tight) == expected
    assert not roomy and "larger than the free memory" in tight[0]
