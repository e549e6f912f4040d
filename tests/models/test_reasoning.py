import pytest

from puna.models.reasoning import ReasoningSplitter, room_for_constraint
from puna.models.tokenizer import Tokenizer
from tests.models.files import byte_level_tokenizer, source_of, vocabulary_of

FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "answer"),
    [
        ("", " \nPlain <think>a</think> \n", "", " \nPlain <think>a</think> \n"),
        ("", "<thin", "", "<thin"),
        ("", "<thing>", "", "<thing>"),
        ("", " ", "", " "),
        ("", "\n<think>\na < b\n\n</ c\n</think>\n\nYes </think> \n", "a < b\n\n</ c", "Yes </think> \n"),
        ("", "<think>\n\n</think>\n\nYes", "", "Yes"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("assistant\n<think>\n", " So.\n</think>\nYes", "So.", "Yes"),
        ("assistant\n<think>\n\n</think>\n\n", "Yes", "", "Yes"),
        ("", "[THINK]So.[/THINK]Yes", "So.", "Yes"),
        ("", "<|channel>thought\nSo.\n<channel|>Yes", "So.", "Yes"),
        ("<|turn>model\n<|channel>thought\n<channel|>", "Yes", "", "Yes"),
        ("", f"<|channel|>analysis<|message|>So <|e {FINAL}Yes <|", "So <|e", "Yes <|"),
        ("", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("", "<|channel|>analysis<|message|>So.<|end|><|start|>assis", "So.", ""),
    ],
)
def test_the_parts_are_the_same_however_the_reply_is_cut(prompt, reply, reasoning, answer):
    for size in range(1, len(reply) + 1):
        splitter = ReasoningSplitter(prompt)
        parts = [splitter.add(reply[start : start + size]) for start in range(0, len(reply), size)]
        parts.append(splitter.add("", last=True))
        assert tuple(map("".join, zip(*parts, strict=True))) == (reasoning, answer)
    assert ReasoningSplitter(prompt).add(reply, last=True) == (reasoning, answer)


def test_text_is_not_held_longer_than_it_must_be():
    splitter = ReasoningSplitter()
    pieces = ("<think>", "a", " b </", "think>", "c ", "<")
    assert [splitter.add(p) for p in pieces] == [
        ("", ""),
        ("a", ""),
        (" b", ""),
        ("", ""),
        ("", "c "),
        ("", "<"),
    ]


@pytest.mark.parametrize(
    ("prompt", "added", "after"),
    [
        ("assistant\n", "", ""),
        ("<think>\n", "", "</think>"),
        ("<|start|>assistant", "<|channel|>final<|message|>", ""),
    ],
)
def test_a_constraint_waits_only_for_reasoning_that_is_open(prompt, added, after):
    tokenizer = Tokenizer(source_of(vocabulary_of(byte_level_tokenizer())))
    tokens = tokenizer.encode(prompt)
    assert room_for_constraint(tokenizer, tokens) == (tokens + tokenizer.encode(added), after)


def test_marks_are_seen_even_if_the_file_makes_them_control_tokens():
    original = byte_level_tokenizer()
    original.add_special_tokens(["[THINK]", "[/THINK]"])
    tokenizer = Tokenizer(source_of(vocabulary_of(original)))
    splitter = ReasoningSplitter.after(tokenizer, original.encode("<|im_start|>[THINK]\n").ids)
    reply = b"".join(map(tokenizer.piece, original.encode("a[/THINK]b<|im_end|>").ids))
    assert splitter.add(reply.decode()) == ("a", "b")
