"""Constraints on an answer, as masks over the vocabulary. llguidance does the parsing."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from puna.engine.gbnf import literal, to_lark
from puna.engine.json_schema import narrowed
from puna.engine.settings import Constraint
from puna.errors import PunaError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from puna.models.tokenizer import Tokenizer


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    # A GBNF grammar is parsed by the character, so one mask may visit every node of the vocabulary's trie.
    return LLParserLimits(max_items_in_row=100_000, step_max_items=20_000_000, verbose_errors=False)


def _one_line(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    told = next((line for line in lines if line.startswith("error: ")), lines[0])
    told = re.sub(r"^(error: |(at )?\d+\(\d+\): |failed to compile JSON schema: |lark )+| \(at .*", "", told)
    told = told.replace("NoExtensionBias", "no token can follow")
    return "".join(c if c.isprintable() else " " for c in told)[:300]


@lru_cache(32)
def translate(constraint: Constraint) -> str:
    """To llguidance's dialect of Lark."""
    from llguidance import LLMatcher, regex_to_lark

    from puna.models.tokenizer import check_text

    text = check_text(constraint.text)
    if constraint.kind == "grammar":
        rules = to_lark(text, "answer")
    elif constraint.kind == "JSON schema":
        rules = f"answer: %json {narrowed(text)}"
    else:
        rules = f"answer: /{regex_to_lark(text, 'dw')}/"
    if constraint.after:
        start = (
            f"start: free /\\n/? /\\n/? answer\nfree[lazy]: /(?s:.*){literal(check_text(constraint.after))}/"
        )
    else:
        start = "start: answer"
    grammar = LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\n{start}\n{rules}\n')
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    if failed:
        raise PunaError(f"the {constraint.kind} cannot be used: {_one_line(messages[0])}")
    return grammar


class Guide:
    """Follows one answer through its constraint."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def mask(self, guesses: Sequence[int] = ()) -> bytes:
        """The tokens that may follow. The `guesses` must be among the `possible`."""
        if not guesses:
            return self._matcher.compute_bitmask()
        self._matcher.consume_tokens(list(guesses))
        mask = self._matcher.compute_bitmask()
        self._matcher.rollback(len(guesses))
        return mask

    def possible(self, guesses: list[int]) -> int:
        """How many of these tokens could come next."""
        return self._matcher.validate_tokens(guesses)

    def advance(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def fault(self) -> str | None:
        error = self._matcher.get_error()
        return f"the constraint cannot go on: {_one_line(error)}" if error else None


class Guides:
    """One vocabulary's constraints. It is indexed at the first, and the latest ones stay compiled."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._lock = threading.Lock()
        self._matcher = lru_cache(16)(partial(_compile, cache(partial(_index, tokenizer))))

    def start(self, constraint: Constraint) -> Guide:
        with self._lock:
            return Guide(self._matcher(constraint).deep_copy())


def _index(tokenizer: "Tokenizer") -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not (ends := sorted(tokenizer.end_tokens)):
        raise PunaError("the model has no end token, so it cannot be constrained")
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)), eos_token=ends)


def _compile(index: Callable[[], "LLTokenizer"], constraint: Constraint) -> "LLMatcher":
    from llguidance import LLMatcher

    matcher = LLMatcher(index(), translate(constraint), log_level=0, limits=_limits())
    matcher.compute_bitmask()
    if error := matcher.get_error():
        raise PunaError(f"the {constraint.kind} cannot be used: {_one_line(error)}")
    return matcher


class _Vocabulary:
    """What llguidance asks of a tokenizer. To it, a token that starts with byte 255 is not text."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [tokenizer.piece(token) or b"\xff<%d>" % token for token in range(tokenizer.size)]
        for token in tokenizer.end_tokens:
            self.tokens[token] = b"\xff<%d>" % token

    def __call__(self, text: Any) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), add_bos=False)
