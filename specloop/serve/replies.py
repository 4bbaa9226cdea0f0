"""Deltas and outputs in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from specloop.engine import Delta, Output
from specloop.serve.protocol import Body, Chat

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    """To one request, whose choices have these outputs. The engine's thread only ever appends to their lists."""

    def __init__(self, body: Body, outputs: Sequence[Output], tokenizer: Any, model: str) -> None:
        self._body, self._outputs, self._tokenizer = body, outputs, tokenizer
        self._chat, self._sent, self._offsets = isinstance(body, Chat), [0] * len(outputs), [0] * len(outputs)
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self) -> dict[str, Any]:
        choices = [
            self._choice(Delta(index=index, token_ids=output.token_ids, text=output.text, output=output), "message")
            for index, output in enumerate(self._outputs)
        ]
        return self._object("chat.completion", choices) | {"usage": self._usage()}

    def chunk(self, delta: Delta) -> dict[str, Any]:
        return self._object("chat.completion.chunk", [self._choice(delta, "delta")])

    def usage_chunk(self) -> dict[str, Any]:
        return self._object("chat.completion.chunk", []) | {"usage": self._usage()}

    def _object(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, delta: Delta, key: str) -> dict[str, Any]:
        index, start = delta.index, self._sent[delta.index]
        self._sent[index] += len(delta.token_ids)
        choice = {
            "index": index,
            "logprobs": self._logprobs(index, slice(start, self._sent[index])),
            "finish_reason": delta.output and delta.output.finish_reason,
        }
        if self._chat:
            return choice | {key: {"content": delta.text} | ({} if start else {"role": "assistant"})}
        if start or not getattr(self._body, "echo", False):
            return choice | {"text": delta.text}
        prompt = self._body.prompts[index // (self._body.n or 1)]
        return choice | {"text": (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + delta.text}

    def _logprobs(self, index: int, span: slice) -> dict[str, Any] | None:
        output = self._outputs[index]
        if output.logprobs is None or output.top_logprobs is None:
            return None
        chosen = list(map(self._entry, output.token_ids[span], output.logprobs[span]))
        tops = [list(map(self._entry, top, top.values())) for top in output.top_logprobs[span]]
        if self._chat:
            return {"content": [own | {"top_logprobs": top} for own, top in zip(chosen, tops, strict=True)]}
        *offsets, self._offsets[index] = accumulate((len(own["token"]) for own in chosen), initial=self._offsets[index])
        return {
            "tokens": [own["token"] for own in chosen],
            "token_logprobs": [own["logprob"] for own in chosen],
            "top_logprobs": [{each["token"]: each["logprob"] for each in reversed(top)} for top in tops],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        # Twice, because SentencePiece drops the space that begins a text.
        alone, twice = (self._tokenizer.decode([token] * n, clean_up_tokenization_spaces=False) for n in (1, 2))
        text = alone if "\ufffd" in alone else twice[len(alone) :]
        spelt = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": spelt}

    def _usage(self) -> dict[str, Any]:
        outputs = self._outputs
        prompt = sum(len(output.prompt_ids) for output in outputs[:: self._body.n or 1])
        new = sum(len(output.token_ids) for output in outputs)
        accepted = sum(sum(output.accepted_per_step) for output in outputs)
        rejected = sum(sum(output.proposed_per_step) for output in outputs) - accepted
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        totals = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return totals | {"completion_tokens_details": details}
