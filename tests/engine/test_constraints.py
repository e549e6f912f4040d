import json
import random
import re
from functools import cache
from itertools import product

import pytest

from puna import Constraint, PunaError, Sampling
from puna.engine.constraints import Guides
from puna.models.tokenizer import Tokenizer
from tests.engine.backends import Watched
from tests.tiny_model import model_for, tiny_source

SOURCE = tiny_source()
TOKENIZER = Tokenizer(SOURCE)
GUIDES = Guides(TOKENIZER)
[END] = TOKENIZER.end_tokens


def accepts(constraint, text):
    guide = GUIDES.start(constraint)
    for token in [*TOKENIZER.encode(text, add_bos=False), END]:
        if not guide.mask()[token // 8] >> token % 8 & 1:
            return False
        assert token == END or guide.advance(token)
    return True


def random_expression(rng, depth, rules):
    """As GBNF, and as a function from a text and a position to the positions where it may end."""
    kind = rng.choice(["text", "class", "rule"] + ["sequence", "choice", "repeat"] * 2 * (depth > 0))
    if kind == "text":
        word = "".join(rng.choices("ab", k=rng.randint(0, 2)))
        return f'"{word}"', lambda text, at: {at + len(word)} if text.startswith(word, at) else set()
    if kind == "class":
        spelling, letters = rng.choice([("[ab]", "ab"), ("[^a]", "bc"), ("[b-c]", "bc"), (".", "abc")])
        return spelling, lambda text, at: {at + 1} if at < len(text) and text[at] in letters else set()
    if kind == "rule":  # after a character, since llama.cpp refuses left recursion
        name = rng.choice(list(rules))
        return (
            f'("c" {name})?',
            lambda text, at: {at} | (rules[name](text, at + 1) if text[at : at + 1] == "c" else set()),
        )
    (one, first), (other, second) = (random_expression(rng, depth - 1, rules) for _ in "12")
    if kind == "sequence":
        return f"{one} {other}", lambda text, at: {
            end for mid in first(text, at) for end in second(text, mid)
        }
    if kind == "choice":
        return f"({one} | {other})", lambda text, at: first(text, at) | second(text, at)
    mark, least, most = rng.choice(
        [("*", 0, 9), ("+", 1, 9), ("?", 0, 1), ("{2}", 2, 2), ("{1,3}", 1, 3), ("{2,}", 2, 9), ("{0}", 0, 0)]
    )

    def repeated(text, at):
        ends = [{at}]
        for _ in range(most):
            ends.append({end for mid in ends[-1] for end in first(text, mid)})
        return set().union(*ends[least:])

    return f"({one}){mark}", repeated


def test_random_grammars_accept_what_a_plain_recognizer_does():
    texts = ["".join(letters) for length in range(5) for letters in product("abc", repeat=length)]
    accepted = 0
    for seed in range(60):
        rng, rules, lines = random.Random(seed), dict.fromkeys(["root", "x-1"]), []
        for name in rules:
            spelling, recognizer = random_expression(rng, 3, rules)
            rules[name] = cache(recognizer)
            lines.append(f"{name} ::= {spelling}")
        constraint = Constraint.gbnf("\n".join(lines))
        expected = [text for text in texts if len(text) in rules["root"](text, 0)]
        assert [text for text in texts if accepts(constraint, text)] == expected, lines
        accepted += len(expected)
    assert accepted > 500


@pytest.mark.parametrize("recursion", ["", '\nloop ::= "x" loop?'])
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('\ufeff# note\r\nroot ::=\r\n  "a" |\r\n  ( "b" # why\r\n "c" )\r\n\r\n', ["a", "bc"], ["b", ""]),
        (
            r'root ::= "\x41\u00e9\n\"\\/@a" [\[\]^-] [^\u4e00-\u9fff]',
            ['A\xe9\n"\\/@a-\U0001f600'],
            ['A\xe9\n"\\/@a-\u4e2d'],
        ),
        ('root ::= "ab"{ 2 , 3 } | | "c"+?', ["abab", "ababab", "", "cc"], ["ab", "abb"]),
        ('root ::= "a"\nroot ::= "b" .', ["b\n", "b\xe9"], ["a", "b"]),
        ('root ::= "a"{1,2001}', ["a" * 2002], [""]),
    ],
)
def test_gbnf_is_read_as_llama_cpp_reads_it(grammar, good, bad, recursion):
    constraint = Constraint.gbnf(grammar + recursion)
    assert [text for text in good + bad if accepts(constraint, text)] == good


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (Constraint.gbnf, 'main ::= "a"', "no rule named root"),
        (Constraint.gbnf, "root ::= other", "rule other"),
        (Constraint.gbnf, 'root ::= "a"\n  | "b"', "line 2, column 3"),
        (Constraint.gbnf, r'root ::= "\d"', "known escape"),
        (Constraint.gbnf, "root ::= <think>", "tokens such as"),
        (Constraint.gbnf, 'root ::= "a"{3,2}', "least count"),
        (Constraint.gbnf, "root ::= " + "(" * 2000, "too deeply"),
        (Constraint.regex, "a(", "unclosed group"),
        (Constraint.regex, "(?=a)", "look-around"),
        (Constraint.regex, "\ud800", "UTF-8"),
        (Constraint.json, "{", "not JSON"),
        (Constraint.json, [], "should be an object"),
        (Constraint.json, {"type": "whole"}, "whole"),
        (Constraint.json, {"uniqueItems": True}, "uniqueItems"),
        (Constraint.json, {"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(make, given, message):
    with pytest.raises(PunaError, match=message) as refusal:
        make(given)
    assert str(refusal.value).isprintable()


def test_a_recursive_grammar_may_offer_thousands_of_words():
    words = " | ".join(f'"w{number}x"' for number in range(2100))
    assert accepts(Constraint.gbnf(f"root ::= ({words}) root?"), "w2021xw1x")


def test_a_constraint_can_wait_for_a_mark():
    constraint = Constraint.json({"type": "integer"}, after="</think>")
    texts = ["hm <é>\n</think>\n\n12", "</think>1", "12", "hm", "</think>x</think>1"]
    assert [text for text in texts if accepts(constraint, text)] == texts[:2]


@pytest.mark.parametrize("ready", [True, False], ids=["in step", "ahead"])
def test_a_model_that_knows_nothing_keeps_to_each_constraint(backend, ready):
    model = model_for(SOURCE, Watched(backend, ready))
    fields = {"n": {"type": "integer", "minimum": 3, "maximum": 77}, "s": {"type": "string", "maxLength": 5}}
    schema = {"type": "object", "properties": fields, "required": ["n", "s"], "additionalProperties": False}
    constraints = (
        Constraint.json(schema),
        Constraint.regex(r"\d{3}[à-ö]+\.?"),
        Constraint.gbnf('root ::= "(" root ")" | "x"'),
    )
    for seed, ignore_eos in (0, False), (1, True):
        sampling = Sampling(seed=seed, ignore_eos=ignore_eos, logit_bias={TOKENIZER.encode(".")[-1]: 3})
        answers = [model.generate("hi", constraint=c, sampling=sampling, max_tokens=200) for c in constraints]
        record, code, nest = map("".join, answers)
        assert 3 <= json.loads(record)["n"] <= 77 and len(json.loads(record)["s"]) <= 5
        assert re.fullmatch(r"[0-9]{3}[à-ö]+\.?", code)
        assert nest == "(" * (len(nest) // 2) + "x" + ")" * (len(nest) // 2)
        assert [answer.finish_reason for answer in answers] == ["end"] * 3
    assert bool(model.runner.backend.fed) != ready


def test_a_bias_against_all_that_is_allowed_fails_that_request_alone(backend):
    model, ban = model_for(SOURCE, backend), Sampling(logit_bias={TOKENIZER.encode("x")[-1]: float("-inf")})
    stuck, free = (model.generate("hi", constraint=Constraint.regex(text), sampling=ban) for text in "xy")
    assert "".join(free) == "y"
    with pytest.raises(PunaError, match="banned"):
        next(stuck)
