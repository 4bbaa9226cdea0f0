"""Deltas and outputs in OpenAI's shapes."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from specloop.data.token_bytes import TokenBytes
from specloop.engine import Delta, Output, Request
from specloop.serve.logprobs import CompletionLogprobs, chat_logprobs
from specloop.serve.message import MessageParser, Parts, typed_tools
from specloop.serve.protocol import Body, Chat
from specloop.serve.response_templates import response_template


class Reply:
    """The reply to one HTTP request, built from its choices' requests and outputs. The outputs only grow."""

    def __init__(
        self, body: Body, requests: Sequence[Request], outputs: Sequence[Output], tokenizer: Any, model: str
    ) -> None:
        self._body, self._requests, self._outputs, self._tokenizer = body, requests, outputs, tokenizer
        self._chat, self._spell = isinstance(body, Chat), TokenBytes(tokenizer)
        self._sent: dict[int, int] = {}  # the tokens of each choice that has begun
        self._tools = typed_tools(tools := body.template_kwargs.get("tools"))
        self._template = response_template(tokenizer, tools=bool(tools)) if self._chat else None
        self._parsers: dict[int, MessageParser] = {}
        self._tables: dict[int, CompletionLogprobs] = {}
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self) -> dict[str, Any]:
        choices = [
            self._choice(Delta(index=index, token_ids=output.token_ids, text=output.text, output=output), whole=True)
            for index, output in enumerate(self._outputs)
        ]
        return self._object("chat.completion", choices) | {"usage": self._usage()}

    def chunk(self, delta: Delta) -> dict[str, Any]:
        chunk = self._object("chat.completion.chunk", [self._choice(delta, whole=False)])
        if self._body.stream_options and self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._token_counts(sum(self._sent.values()))
        return chunk

    def usage_chunk(self) -> dict[str, Any]:
        return self._object("chat.completion.chunk", []) | {"usage": self._usage()}

    def _object(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        is_first, start = delta.index not in self._sent, self._sent.get(delta.index, 0)
        span = slice(start, start + len(delta.token_ids))
        self._sent[delta.index] = span.stop
        choice = {"index": delta.index, "finish_reason": delta.output and delta.output.finish_reason}
        if self._chat:
            return choice | self._chat_choice(delta, span, is_first=is_first, whole=whole)
        return choice | self._completion_choice(delta, span, is_first=is_first)

    def _chat_choice(self, delta: Delta, span: slice, *, is_first: bool, whole: bool) -> dict[str, Any]:
        output, choice = self._outputs[delta.index], dict[str, Any](logprobs=None)
        if output.logprobs is not None and output.top_logprobs is not None:
            scores = output.logprobs[span], output.top_logprobs[span]
            choice["logprobs"] = chat_logprobs(self._spell, delta.token_ids, *scores)
        parts = Parts(content=delta.text)
        if parser := self._parser(delta.index):
            parts = parser.read(delta.token_ids, None if delta.output is None else delta.output.finish_reason)
            if delta.output is not None and delta.output.finish_reason == "stop" and parser.call_count:
                choice["finish_reason"] = "tool_calls"
            if delta.output is not None:
                del self._parsers[delta.index]
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = None if parts.tool_calls and not parts.content else parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            message["tool_calls"] = parts.tool_calls
        if whole:
            for call in parts.tool_calls:
                del call["index"]
        return choice | {"message" if whole else "delta": message}

    def _parser(self, index: int) -> MessageParser | None:
        if self._template is not None and index not in self._parsers:
            most_calls = 1 if (self._body.model_extra or {}).get("parallel_tool_calls") is False else None
            request = self._requests[index]
            self._parsers[index] = MessageParser(self._tokenizer, self._template, request, self._tools, most_calls)
        return self._parsers.get(index)

    def _completion_choice(self, delta: Delta, span: slice, *, is_first: bool) -> dict[str, Any]:
        output, echoed = self._outputs[delta.index], ""
        if is_first and getattr(self._body, "echo", False):
            prompt = self._body.prompts[delta.index // (self._body.n or 1)]
            echoed = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        choice: dict[str, Any] = {"text": echoed + delta.text, "logprobs": None}
        if output.logprobs is None or output.top_logprobs is None:
            return choice
        if is_first:
            self._tables[delta.index] = CompletionLogprobs(self._spell, frozenset(self._tokenizer.all_special_ids))
        table, before = self._tables[delta.index], dict[str, Any]()
        if is_first and output.prompt_logprobs is not None and output.prompt_top_logprobs is not None:
            before = table.of_prompt(echoed, output.prompt_ids, output.prompt_logprobs, output.prompt_top_logprobs)
        new = table.of_answer(delta.token_ids, output.logprobs[span], output.top_logprobs[span])
        return choice | {"logprobs": {key: before.get(key, []) + column for key, column in new.items()}}

    def _usage(self) -> dict[str, Any]:
        outputs = self._outputs
        accepted = sum(sum(output.accepted_per_step) for output in outputs)
        rejected = sum(sum(output.proposed_per_step) for output in outputs) - accepted
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        counts = self._token_counts(sum(len(output.token_ids) for output in outputs))
        cached = sum(output.cached_tokens for output in outputs[:: self._body.repeats])  # a prompt counts once
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": details}

    def _token_counts(self, new: int) -> dict[str, Any]:
        prompt = sum(len(output.prompt_ids) for output in self._outputs[:: self._body.n or 1])
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
