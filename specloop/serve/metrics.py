"""The counters of `/metrics`, in Prometheus' text format. vLLM's names have vLLM's meanings."""

from collections.abc import Sequence


class Metrics:
    """The decoding thread adds to it, and the event loop reads it. `depth` is the tree's, or 0 without a drafter."""

    def __init__(self, depth: int) -> None:
        self._prompt_tokens = self._new_tokens = self._finished = 0
        self._steps = self._drafts = self._draft_tokens = 0
        self._accepted_at = [0] * depth

    def add_prompt(self, length: int) -> None:
        self._prompt_tokens += length

    def add_tokens(self, count: int, proposed: Sequence[int], accepted: Sequence[int], *, finished: bool) -> None:
        """One choice's new tokens, and the draft tokens of each step that gave them."""
        self._new_tokens += count
        self._finished += finished
        self._steps += len(proposed)
        self._drafts += sum(size > 0 for size in proposed)
        self._draft_tokens += sum(proposed)
        for length in accepted:
            for position in range(length):
                self._accepted_at[position] += 1

    def text(self, model: str, *, running: int, waiting: int) -> str:
        escaped = model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        label = f'model_name="{escaped}"'
        values = {
            "vllm:num_requests_running": running,
            "vllm:num_requests_waiting": waiting,
            "vllm:request_success_total": self._finished,
            "vllm:prompt_tokens_total": self._prompt_tokens,
            "vllm:generation_tokens_total": self._new_tokens,
            "specloop:steps_total": self._steps,
        }
        if self._accepted_at:
            values["vllm:spec_decode_num_drafts_total"] = self._drafts
            values["vllm:spec_decode_num_draft_tokens_total"] = self._draft_tokens
            values["vllm:spec_decode_num_accepted_tokens_total"] = sum(self._accepted_at)
        lines = []
        for name, value in values.items():
            lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
            lines.append(f"{name}{{{label}}} {value}")
        if self._accepted_at:
            name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
            lines.append(f"# TYPE {name} counter")
            for position, count in enumerate(self._accepted_at):
                lines.append(f'{name}{{{label},position="{position}"}} {count}')
        return "\n".join(lines) + "\n"
