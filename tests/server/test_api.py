"""The endpoints, through the official client."""

import json
import re

import openai
import pytest

from puna import Constraint, Sampling
from tests.server.conftest import until_idle

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

QUESTION = [{"role": "user", "content": "why is the sky blue"}]
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}, "side": {"enum": ["left", "right"]}},
    "required": ["sure", "side"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture
def chat(served):
    def create(messages=QUESTION, extra=None, **given):
        given = {"model": "tiny", "max_tokens": 12, "seed": 1} | given
        extra = {"cache_prompt": False, **(extra or {})}
        return served.client.chat.completions.create(messages=messages, extra_body=extra, **given)

    return create


@pytest.fixture
def complete(served):
    return lambda **given: served.client.completions.create(**{"model": "tiny", "max_tokens": 12} | given)


def expected(model, prompt=QUESTION, seed=1, **settings):
    return "".join(model.generate(prompt, max_tokens=12, sampling=Sampling(seed=seed, **settings)))


def test_a_chat_gets_what_the_python_api_gives(chat, alone):
    reply = chat()
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected(alone))
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "tiny", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(alone.encode(QUESTION)), 12)


def test_sampling_fields_reach_the_sampler(chat, alone):
    standard = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 2.0}
    extra = {"top_k": 3, "repeat_penalty": 1.3, "xtc_probability": 0.5}
    text = chat(extra=extra, **standard).choices[0].message.content
    assert text == expected(alone, **standard, **extra) != expected(alone)
    [letter] = alone.tokenizer.encode("z", add_bos=False)
    assert chat(logit_bias={str(letter): 100}).choices[0].message.content == "z" * 12
    assert chat(extra={"logit_bias": [[letter, 100], [0, False]]}).choices[0].message.content == "z" * 12


def test_a_stream_adds_up_to_the_whole(chat):
    asked = {"n": 2, "logprobs": True, "top_logprobs": 3, "extra": {"ignore_eos": True}}
    whole = chat(**asked)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **asked)
    assert (last.choices, last.usage, last.object) == ([], whole.usage, "chat.completion.chunk")
    assert whole.usage.completion_tokens == 24 and len({chunk.id for chunk in chunks}) == 1
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [record for part in parts for record in part.logprobs.content] == choice.logprobs.content
        spelled = b"".join(bytes(record.bytes) for record in choice.logprobs.content)
        assert spelled.decode(errors="replace") == choice.message.content
        assert all(len(record.top_logprobs) == 3 for record in choice.logprobs.content)


def test_completions_take_text_ids_and_lists_of_them(complete, alone):
    texts = [expected(alone, prompt, temperature=0) for prompt in ("one", "two")]
    ids = alone.encode("two")
    for prompt, wanted in (("one", texts[:1]), (ids, texts[1:]), (["one", "two"], texts), ([ids], texts[1:])):
        reply = complete(prompt=prompt, temperature=0, n=2)
        assert [choice.text for choice in reply.choices] == [text for text in wanted for _ in range(2)]
        assert [choice.index for choice in reply.choices] == list(range(2 * len(wanted)))
    assert reply.usage.prompt_tokens == len(ids)
    chunks = complete(prompt="one", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]


def test_completions_have_their_own_form_of_logprobs(complete):
    [choice] = complete(prompt="one", logprobs=2, extra_body={"regex": "[a-z]{40}"}).choices
    odds = choice.logprobs
    assert "".join(odds.tokens) == choice.text
    for token, logprob, top, offset in zip(
        odds.tokens, odds.token_logprobs, odds.top_logprobs, odds.text_offset, strict=True
    ):
        assert choice.text[offset:].startswith(token) and top[token] == logprob < 0 and len(top) in (2, 3)


def test_a_stop_ends_the_text_before_it(chat):
    for stop in ("END", ["never", "END"]):
        [choice] = chat(stop=stop, extra={"regex": "abcENDdef"}).choices
        assert (choice.message.content, choice.finish_reason) == ("abc", "stop")


def test_no_tokens_can_be_asked_for(chat):
    assert chat(max_tokens=0).choices[0].message.content == ""
    assert [chunk.choices[0].finish_reason for chunk in chat(max_tokens=0, stream=True)] == ["length"]


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
        {"grammar": r'root ::= "{\"sure\": " ("true" | "false") ", \"side\": \"left\"}"'},
    ],
)
def test_constraints_shape_the_answer(chat, extra):
    [choice] = chat(max_tokens=99, extra=extra).choices
    answer = json.loads(choice.message.content)
    assert type(answer["sure"]) is bool and answer["side"] in ("left", "right")
    assert choice.finish_reason == "stop"


def test_a_json_object_starts_as_one(chat):
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_reasoning_is_set_apart(chat, served, monkeypatch):
    generate, asked = served.model.generate, []

    def scripted(prompt, constraint, **given):
        asked.append(constraint)
        return generate(prompt, constraint=Constraint.regex("let me see</think>yes"), **given)

    monkeypatch.setattr(served.model, "generate", scripted)
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = chat(max_tokens=99, extra=thinking).choices[0].message
    assert (message.reasoning_content, message.content) == ("let me see", "yes")
    deltas = [c.choices[0].delta for c in chat(max_tokens=99, stream=True, extra=thinking | {"regex": "yes"})]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "let me see"
    assert "".join(delta.content for delta in deltas) == "yes"
    assert asked == [None, Constraint.regex("yes", after="</think>")]


def test_messages_and_variables_stay_text(chat, served, monkeypatch):
    generate, prompts, tokenizer = served.model.generate, [], served.model.tokenizer
    monkeypatch.setattr(
        served.model, "generate", lambda p, **given: prompts.append(p) or generate(p, **given)
    )
    end = "<|end_of_text|>"
    parts = [{"type": "text", "text": end}, {"type": "text", "text": "{{ 1 + 1 }}"}]
    chat([{"role": "developer", "content": parts}], extra={"chat_template_kwargs": {"mood": end}})
    assert prompts[0].count(tokenizer.eos) == 1
    assert (
        b"".join(map(tokenizer.piece, prompts[0])).decode()
        == f"<system>{end}\n{{{{ 1 + 1 }}}}<assistant>{end}"
    )


def test_an_answer_can_be_sent_back_with_values_that_ask_for_nothing(chat):
    history = [*QUESTION, chat().choices[0].message.model_dump() | {"parsed": {}}, *QUESTION]
    plain = chat(history).choices
    assert chat(history, tools=[], tool_choice="none", store=False, user="u", stop=None).choices == plain


def test_a_repeated_prompt_comes_from_the_cache(complete):
    prompt = list(range(200))
    counts = [
        complete(prompt=prompt, extra_body={"cache_prompt": shares}).usage.prompt_tokens_details.cached_tokens
        for shares in (True, True, False)
    ]
    assert counts[0] == counts[2] == 0 and 192 <= counts[1] < 200


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"tools": [{"type": "function"}]}, "tools is not supported"),
        ({"mirostat": 2}, "mirostat is not supported"),
        ({"temprature": 1}, "temprature is not supported"),
        ({"temperature": "hot"}, "temperature should be a number"),
        ({"top_p": 2}, "should be from 0 to 1"),
        ({"n": 0}, "n: should be greater"),
        ({"n": True}, "n: should be a valid integer"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"max_completion_tokens": 3}, "only one of max_completion_tokens and max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"stop": ""}, "cannot be empty"),
        ({"stop": ["a"] * 33}, "at most 32"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of the form"),
        ({"messages": ["hi"]}, "messages[0]: should be an object"),
        ({"response_format": {"type": "json_schema"}}, "needs one schema"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"regex": "a", "json_schema": {}}, "only one of"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused(chat, extra, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(extra=extra, stream=True)
    assert words in refusal.value.body["message"] and refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"echo": True}, "echo is not supported"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["fine", [515]]}, "outside the model's vocabulary"),
        ({"prompt": [1, "a"]}, "a list of token ids"),
        ({"prompt": ["a", "b"], "n": 128}, "at most 128"),
    ],
)
def test_a_refused_completion_leaves_nothing_running(complete, served, given, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)):
        complete(**{"prompt": "a", "max_tokens": None, "extra_body": {"ignore_eos": True}} | given)
    until_idle(served.model)


def test_an_error_does_not_tell_where_the_model_is(chat, served, monkeypatch):
    monkeypatch.setattr(served.model, "template", None)
    with pytest.raises(openai.BadRequestError) as refusal:
        chat()
    assert refusal.value.body["message"].startswith("tiny: the model has no chat template")


def test_the_model_is_listed_and_no_other_answers(served, chat):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").id == "tiny"
    for call in (lambda: served.client.models.retrieve("other"), lambda: chat(model="other")):
        with pytest.raises(openai.NotFoundError, match="the model is 'tiny'"):
            call()
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings is not supported"):
        served.client.embeddings.create(model="tiny", input="a")
