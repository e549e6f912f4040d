"""Answers and errors in OpenAI's shapes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any

from puna.engine.answer import Alternative, TokenLogprob
from puna.engine.generation import Generation
from puna.errors import PunaError
from puna.models.reasoning import ReasoningSplitter
from puna.models.tokenizer import Tokenizer
from puna.server.requests import ChatRequest, Request, RequestError

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity."""


@dataclass
class Choice:
    index: int
    generation: Generation
    prompt_tokens: int
    splitter: ReasoningSplitter | None
    begun: bool = False
    ended: bool = False


@dataclass
class Reply:
    """All the choices of one request. A thread may read it while another steps the model."""

    request: Request
    choices: list[Choice]
    tokenizer: Tokenizer

    @property
    def finished(self) -> bool:
        """Whether there is no more to wait for: all have finished, or one has failed."""
        generations = [choice.generation for choice in self.choices]
        return all(g.finish_reason for g in generations) or any(g.error for g in generations)

    def whole(self) -> Json:
        self._check()
        return {"choices": [self._read(choice, "message") for choice in self.choices], "usage": self.usage()}

    def deltas(self) -> list[Json]:
        """What each choice has gained since the last call."""
        self._check()
        news = (self._read(choice, "delta") for choice in self.choices if not choice.ended)
        return [delta for delta in news if delta]

    def usage(self) -> Json:
        firsts = self.choices[:: self.request.n]  # a prompt counts once
        prompt = sum(choice.prompt_tokens for choice in firsts)
        written = sum(len(choice.generation.tokens) for choice in self.choices)
        cached = sum(choice.generation.timing.cached_tokens for choice in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def close(self) -> None:
        for choice in self.choices:
            choice.generation.close()

    def _check(self) -> None:
        for choice in self.choices:
            if error := choice.generation.error:
                raise error

    def _read(self, choice: Choice, key: str) -> Json | None:
        finish = choice.generation.finish_reason  # before the text, or its end might be missed
        if finish == "cancelled":
            raise choice.generation.error or RequestError("the request was cancelled", 503)
        text, records = choice.generation.take()
        reasoning, text = choice.splitter.add(text, bool(finish)) if choice.splitter else ("", text)
        if not (text or reasoning or records or finish):
            return None
        if isinstance(self.request, ChatRequest):
            message = {} if choice.begun else {"role": "assistant"}
            message |= {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})
            body: Json = {key: message}
        else:
            body = {"text": text}
        choice.begun, choice.ended = True, bool(finish)
        logprobs = None if self.request.alternatives is None else self._logprobs(records)
        reason = finish and ("length" if finish == "length" else "stop")
        return {"index": choice.index, **body, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, records: Sequence[TokenLogprob]) -> Json:
        def name(token: Alternative | TokenLogprob) -> str:
            spelling = token.bytes or self.tokenizer.piece(token.id, special=True)
            return spelling.decode(errors="backslashreplace")

        def odds(token: Alternative | TokenLogprob) -> float:
            return max(token.logprob, LEAST_LOGPROB)

        def entry(token: Alternative | TokenLogprob) -> Json:
            return {"token": name(token), "logprob": odds(token), "bytes": list(token.bytes)}

        def with_alternatives(record: TokenLogprob) -> Json:
            return entry(record) | {"top_logprobs": list(map(entry, record.top))}

        def by_name(record: TokenLogprob) -> Json:
            return {name(token): odds(token) for token in record.top} | {name(record): odds(record)}

        if isinstance(self.request, ChatRequest):
            return {"content": [partial(with_alternatives, record) for record in records]}
        return {
            "tokens": list(map(name, records)),
            "token_logprobs": list(map(odds, records)),
            "top_logprobs": [partial(by_name, record) for record in records],
            "text_offset": [record.offset for record in records],
        }


def to_json(value: Json, ensure_ascii: bool = True) -> str:
    """A function stands for its result, so that a long answer's objects need not all exist at once."""
    return json.dumps(value, ensure_ascii=ensure_ascii, check_circular=False, default=call)


def describe_error(error: PunaError) -> tuple[int, Json]:
    """Its HTTP status and its body."""
    status, param = (error.status, error.param) if isinstance(error, RequestError) else (400, None)
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "invalid_api_key" if status == 401 else "model_not_found" if param == "model" else None
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}
