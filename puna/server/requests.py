"""What a request may say, whether it is an HTTP body or a line of a batch."""

import json
import math
import reprlib
from dataclasses import fields
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic import model_validator as validator

from puna.engine.settings import Constraint, Sampling
from puna.errors import PunaError

MAX_BYTES = 8 << 20
MAX_CHOICES = 128

_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "parsed"}
"""They have no bearing on the answer. The official client adds the last to messages."""

_ALWAYS_SO: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("echo", "store", "include_obfuscation"), (False,)),
    **dict.fromkeys(("mirostat", "dynatemp_range"), (0,)),
    "parallel_tool_calls": (True, False),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
"""Parameters that are not supported, with the values that ask for nothing."""


class RequestError(PunaError):
    """A request that gets no answer. `status` is HTTP's."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @validator(mode="before")
    @classmethod
    def _meaningful(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("should be an object")
        return {
            k: v for k, v in given.items() if k not in _LABELS and v not in (None, *_ALWAYS_SO.get(k, ()))
        }


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> list[Any]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(t) is int for t in item))

    prompts = [value] if is_prompt(value) else value
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        raise ValueError("should be a string or a list of token ids, or a list of those")
    return prompts


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None
    reasoning_content: str | None = None


class _Schema(_Object):
    definition: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp has it

    @validator(mode="after")
    def _complete(self) -> Self:
        schemas = (self.json_schema is not None) + (self.definition is not None)
        if schemas and self.type == "text":
            raise ValueError("the type text takes no schema")
        if schemas > 1 or (not schemas and self.type == "json_schema"):
            raise ValueError(f"the type {self.type} needs one schema")
        return self


class _StreamOptions(_Object):
    include_usage: bool = False


class Request(_Object):
    """Made by `parse`."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    # Every stop is looked for after every token, while all the other requests wait.
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_several)] = Field(
        [], max_length=32
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_prompt: bool = True
    response_format: _Format = _Format(type="text")
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    regex: str | None = None
    _sampling: dict[str, Any]

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that it gives, which check themselves."""
        return self._sampling

    @property
    def choices(self) -> int:
        return self.n

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report; None for no log-probabilities at all."""
        raise NotImplementedError

    def constraint(self) -> Constraint | None:
        form = self.response_format
        schema = form.json_schema.definition if form.json_schema else form.definition
        if schema is None and form.type == "json_object":
            schema = {"type": "object"}
        given = [Constraint.json(s) for s in (schema, self.json_schema) if s is not None]
        given += [Constraint.gbnf(self.grammar)] if self.grammar else []
        given += [Constraint.regex(self.regex)] if self.regex is not None else []
        if len(given) > 1:
            raise RequestError("give only one of response_format, json_schema, grammar and regex")
        return given[0] if given else None


class ChatRequest(Request):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None


class TextRequest(Request):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


KINDS: dict[str, type[Request]] = {"/v1/chat/completions": ChatRequest, "/v1/completions": TextRequest}


def decode(data: bytes) -> dict[str, Any]:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not a JSON value")

    try:
        body = json.loads(data.decode("utf-8-sig"), parse_constant=refuse)
    except UnicodeDecodeError as error:
        raise RequestError(f"the request is not UTF-8 text, at byte {error.start + 1}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request should be a JSON object")
    return body


def parse(kind: type[Request], body: dict[str, Any]) -> Request:
    body = {key: _whole(value) for key, value in body.items() if value is not None}
    sampling = {field.name: body.pop(field.name) for field in fields(Sampling) if field.name in body}
    if len(limits := sorted(body.keys() & {"max_completion_tokens", "max_tokens", "n_predict"})) > 1:
        raise RequestError(f"give only one of {' and '.join(limits)}", param=limits[1])
    try:
        request = kind.model_validate(body)
    except ValidationError as errors:
        error = errors.errors()[0]
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:50]}" for key in error["loc"])[1:]
        problem = {"extra_forbidden": " is not supported", "missing": " is missing"}.get(
            error["type"], ": " + error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        )
        raise RequestError(where + problem, param=where) from None
    if request.choices > MAX_CHOICES:
        raise RequestError(f"prompts times n should be at most {MAX_CHOICES}, not {request.choices}")
    if not isinstance(sampling.get("ignore_eos", False), bool):
        raise RequestError("ignore_eos should be true or false", param="ignore_eos")
    if "logit_bias" in sampling:
        sampling["logit_bias"] = _biases(sampling["logit_bias"])
    if type(seed := sampling.get("seed")) is int and seed < 0:  # OpenAI's are signed
        sampling["seed"] = None if seed == -1 else seed % 2**64
    request._sampling = sampling
    return request


def _whole(value: Any) -> Any:
    """A table's column of whole numbers is exported as 16.0 and so on, once it has an empty cell."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _biases(given: Any) -> dict[int, Any]:
    """From OpenAI's object, or from llama.cpp's list of pairs, in which false is a ban."""
    try:
        return {int(str(token)): -math.inf if bias is False else bias for token, bias in dict(given).items()}
    except (TypeError, ValueError):
        problem = f"logit_bias should map token ids to numbers, not {reprlib.repr(given)}"
        raise RequestError(problem, param="logit_bias") from None
