"""llama.cpp's grammars, translated for llguidance so that they accept the same texts.

llguidance cuts text into lexemes greedily before it parses, and GBNF does not: `[a-z]+ "s"` must take "cats".
So each lexeme here is one character, unless the grammar has no recursion and can be one lexeme as a whole.
"""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from puna.errors import PunaError

MAX_REPEATS = 2000
"""llama.cpp refuses a higher least count, and reads a higher greatest count as no limit."""

_SPACE = {False: r"(?:[ \t]|#[^\r\n]*)*", True: r"(?:[ \t\r\n]|#[^\r\n]*)*"}
"""By whether a rule may go on in the next line."""
_NAME = r"[a-zA-Z0-9-]+"
_CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\"\[\]-]|[^\\]"""
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_ANY = r"/[^\x{0}]/"
"""To llama.cpp, NUL ends a token's text."""


def literal(text: str) -> str:
    """A regular expression for just this text."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def to_lark(text: str, start: str) -> str:
    """Rules, of which the one named `start` stands for GBNF's root."""
    try:
        rules = _Parser(text.removeprefix("\ufeff")).rules()
    except RecursionError:
        raise PunaError("the grammar is nested too deeply") from None
    if "root" not in rules:
        raise PunaError("the grammar has no rule named root")
    uses = {name: set(re.findall(f"@({_NAME})", body)) for name, body in rules.items()}
    if missing := set().union(*uses.values()) - rules.keys():
        raise PunaError(f"the grammar uses the rule {min(missing)}, but does not define it")
    prefix = "rule"
    with suppress(CycleError):
        TopologicalSorter(uses).prepare()
        prefix = "RULE"  # in capitals, Lark's rules are parts of lexemes
    names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
    lines = [f"{start}: @root", *(f"@{name}: {body}" for name, body in rules.items())]
    return re.sub(f"@({_NAME})", lambda use: names[use[1]], "\n".join(lines))


class _Parser:
    """Each method reads a construct and returns it in Lark, with @ before the name of a rule."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def rules(self) -> dict[str, str]:
        rules = {}
        self._take(_SPACE[True])
        while self._at < len(self._text):
            name = self._expect(_NAME, "the name of a rule")
            self._take(_SPACE[False])
            self._expect("::=" + _SPACE[True], "::=")
            rules[name] = self._alternatives(nested=False)
            self._expect(r"[\r\n]|\Z", "the end of the rule")
            self._take(_SPACE[True])
        return rules

    def _alternatives(self, nested: bool) -> str:
        sequences = [self._sequence(nested)]
        while self._take(r"\|" + _SPACE[True]):
            sequences.append(self._sequence(nested))
        return " | ".join(sequences)

    def _sequence(self, nested: bool) -> str:
        items: list[str] = []
        while True:
            if (item := self._item()) is not None:
                items.append(item)
            elif repeat := self._take(r"[*+?{]"):
                if not items or not items[-1]:
                    raise self._error(f"nothing comes before {repeat}")
                items[-1] = self._counted(items[-1], nested) if repeat == "{" else f"({items[-1]}){repeat}"
            else:
                return " ".join(filter(None, items)) or '""'
            self._take(_SPACE[nested])

    def _item(self) -> str | None:
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(f"/{literal(self._character())}/")
            return " ".join(characters)
        if self._take(r"\["):
            return self._character_class()
        if self._take(r"\(" + _SPACE[True]):
            inside = self._alternatives(nested=True)
            self._expect(r"\)", ")")
            return f"({inside})"
        if self._take("[<!]"):
            raise self._error("tokens such as <think> are not supported; put their text in quotes")
        if name := self._take(_NAME):
            return f"@{name}"
        return _ANY if self._take(r"\.") else None

    def _character_class(self) -> str:
        negated, ranges = self._take(r"\^"), []
        while not self._take(r"\]"):
            low = self._character()
            high = self._character() if self._take(r"-(?!\])") else low
            ranges.append(f"{literal(low)}-{literal(high)}" if low <= high else "")
        if not any(ranges):
            raise self._error("this character class has no characters")
        return rf"/[^\x{{0}}{''.join(ranges)}]/" if negated else f"/[{''.join(ranges)}]/"

    def _character(self) -> str:
        spelling = self._expect(_CHARACTER, "a character or a known escape")
        if len(spelling) <= 2:
            return _ESCAPES.get(spelling[1:], spelling[-1])
        if (code := int(spelling[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise self._error(f"{spelling} is not a character")
        return chr(code)

    def _counted(self, item: str, nested: bool) -> str:
        space = _SPACE[nested]
        self._take(space)
        least = most = int(self._expect("[0-9]{1,18}", "a count"))
        self._take(space)
        if self._take("," + space):
            most = int(self._take("[0-9]{1,18}") or MAX_REPEATS + 1)
            self._take(space)
        self._expect("}", "}")
        if least > min(most, MAX_REPEATS):
            raise self._error(f"the least count should be at most {min(most, MAX_REPEATS)}")
        return f"({item}){{{least},{most if most <= MAX_REPEATS else ''}}}" if most else '("")'

    def _take(self, pattern: str) -> str | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match[0] if match else None

    def _expect(self, pattern: str, what: str) -> str:
        if (found := self._take(pattern)) is None:
            raise self._error(f"expected {what}")
        return found

    def _error(self, problem: str) -> PunaError:
        line, column = self._text.count("\n", 0, self._at) + 1, self._at - self._text.rfind("\n", 0, self._at)
        return PunaError(f"the grammar cannot be read at line {line}, column {column}: {problem}")
