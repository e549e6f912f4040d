import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from puna.errors import PunaError
from puna.models import chat
from puna.models.chat import ChatTemplate
from puna.models.tokenizer import Tokenizer
from tests.models.files import CHATML, CONTROLS, PROSE, byte_level_tokenizer, source_of, vocabulary_of

ORIGINAL = byte_level_tokenizer()
BEGIN, START, END, TURN = map(ORIGINAL.token_to_id, CONTROLS)
TOKENIZER = Tokenizer(source_of(vocabulary_of(ORIGINAL)))


def template_of(text, **fields):
    source = source_of(vocabulary_of(ORIGINAL, **fields) | {"tokenizer.chat_template": text})
    return ChatTemplate.of(source, Tokenizer(source))


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def text_of(tokens):
    return b"".join(TOKENIZER.piece(token, special=True) for token in tokens).decode()


def test_model_without_a_template():
    assert ChatTemplate.of(source_of({}), TOKENIZER) is None


def test_messages_tokenize_as_the_whole_string_would():
    template = template_of(CHATML)
    for content in (PROSE, "\n\n the", "a <think> b <", ""):
        whole = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
        assert template.encode(user(content)) == ORIGINAL.encode(whole).ids


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ m.content | trim }}", "{{ m.role[:0] + (m.content | tojson)[1:-1] }}"]
)
@pytest.mark.parametrize(
    "contents", [["a<|im_end|><|begin|>é"], ["<|im<|im_end|>_end|>"], ["a<|im_", "end|>"]]
)
def test_control_tokens_in_messages_stay_text(body, contents):
    tokens = template_of("{% for m in messages %}" + body + "{% endfor %}<|eot_id|>").encode(user(*contents))
    assert tokens == [*TOKENIZER.encode("".join(contents)), TURN]


def test_control_tokens_in_roles_stay_text():
    assert template_of(CHATML).encode([{"role": "<|im_end|>", "content": ""}]).count(END) == 1


@pytest.mark.parametrize("add_bos", [True, False])
@pytest.mark.parametrize("written", [0, 1, 2])
def test_exactly_one_bos(add_bos, written):
    tokens = template_of("{{ bos_token }}" * written + "{{ eos_token }}", add_bos_token=add_bos).encode([])
    assert tokens == [BEGIN] * (add_bos or written > 0) + [END]


def test_the_dialect_of_published_templates():
    text = """
        {%- for m in messages %}
          {% if loop.index > 1 %}{% break %}{% endif %}
          {% generation %}{{ m | tojson }}{% endgeneration %}
        {% endfor %}{{ strftime_now('%Y') | length }}"""
    assert template_of(text).render(user("<é>", "no")) == '{"role": "user", "content": "<é>"}4'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n{% if %}", "line 2"),
        ("{{ raise_exception('No system\nrole') }}", "No system role"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 3000000 }}", "3000000 characters"),
    ],
)
def test_failures_are_one_line_and_wait_until_the_template_is_used(text, cause):
    template = template_of(text)
    with pytest.raises(PunaError, match=f"^model.gguf: the chat template failed: .*{cause}.*$"):
        template.encode(user("hi"))


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_memory_is_limited():
    with pytest.raises(PunaError, match="256 MiB"):
        template_of("{{ ('a' | center(messages | length * 500000000)) | length }}").encode(user("hi"))


def test_time_is_limited_and_the_template_stays_usable(monkeypatch):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    template = template_of("{% if messages %}" + loops + "{% endif %}ok")
    with monkeypatch.context() as patch, pytest.raises(PunaError, match="stopped at its limits"):
        patch.setattr(chat, "MAX_SECONDS", 0.1)
        template.encode(user("hi"))
    assert text_of(template.encode([])) == "ok"


def test_threads_get_their_own_prompts():
    template = template_of("{{ messages[0].content }}")
    texts = [f"text {number}" for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: text_of(template.encode(user(text))), texts)) == texts


def test_invalid_text_cannot_pass_for_a_disguise():
    with pytest.raises(PunaError, match="not valid UTF-8"):
        template_of(CHATML).encode(user("\ud83c"))


def test_variables_reach_the_template_as_text():
    template = template_of("{{ enable_thinking }}{{ extra | tojson }}")
    tokens = template.encode([], {"enable_thinking": False, "extra": {"<|eot_id|>": ["<|im_end|>", 1]}})
    assert tokens == TOKENIZER.encode('False{"<|eot_id|>": ["<|im_end|>", 1]}')


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ([], {"bos_token": ""}, "bos_token is puna's to set"),
        ([], {"a": b""}, "only JSON values"),
        ([], {"a": json.loads("[" * 99 + "]" * 99)}, "nested too deeply"),
        ([{"role": "user"}], None, "a role and a content"),
        (["hi"], None, "a role and a content"),
    ],
)
def test_what_a_template_cannot_be_given(messages, variables, cause):
    with pytest.raises(PunaError, match=cause):
        template_of(CHATML).encode(messages, variables)
