"""The latest served texts, with what the target computed at them, and training batches of those."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specloop.core.masks import upload, upload_mask
from specloop.drafters import Drafter
from specloop.drafters.batch import Statistics, TrainingBatch, empty_target_kv
from specloop.drafters.distillation import Answers, Distiller
from specloop.engine.learner import Served
from specloop.rollouts.text import storage_dtype
from specloop.target import Target

_SAMPLED_ROWS = 4096


@dataclass(frozen=True, eq=False)
class ServedText:
    """`tokens` [n] are on the host. The other tensors are on the target's device, and have n - 1 positions.

    taps  each hidden state, [n - 1, H], by tap.
    kv    the target's keys and values, each [KV heads, n - 1, size], by layer.
    """

    tokens: Tensor
    prompt_length: int
    taps: Mapping[int, Tensor]
    kv: Mapping[int, tuple[Tensor, Tensor]]

    def __len__(self) -> int:
        return len(self.tokens)

    def at_answer(self, tap: int) -> Tensor:
        """The hidden state before each answer token."""
        return self.taps[tap][self.prompt_length - 1 :]


class TextBuffer:
    """Holds at most `capacity` tokens, and drops the oldest texts first. `taps` are those of `Served.features`."""

    def __init__(self, target: Target, taps: Sequence[int], kv_layers: Sequence[int], capacity: int) -> None:
        self._target, self._taps, self._kv_layers, self._capacity = target, taps, kv_layers, capacity
        self._dtype = torch.promote_types(target.dtype, torch.float32)
        self.texts: deque[ServedText] = deque()
        self.tokens = 0

    def add(self, served: Served, length: int) -> None:
        """Copy the first `length` tokens of a request, which reach into its answer."""
        output, target = served.output, self._target
        columns = served.features[: length - 1].split(list(map(target.feature_size, self._taps)), dim=1)
        by_tap = dict(zip(self._taps, columns, strict=True))
        taps = {tap: states.to(storage_dtype(target), copy=True) for tap, states in by_tap.items()}
        kv = {}
        for layer in self._kv_layers:
            keys, values = served.target_state.attention(layer).read(slice(served.row, served.row + 1), length - 1)
            kv[layer] = keys[0], values[0]
        tokens = torch.tensor([*output.prompt_ids, *output.token_ids][:length], device="cpu")
        self.texts.append(ServedText(tokens, len(output.prompt_ids), taps, kv))
        self.tokens += length
        while self.tokens > self._capacity:
            self.tokens -= len(self.texts.popleft())

    def clear(self) -> None:
        self.texts.clear()
        self.tokens = 0

    def batch(self, texts: Sequence[ServedText], drafter: Drafter, distiller: Distiller) -> TrainingBatch:
        """For this drafter, whose taps and layers are among the buffer's."""
        target = self._target
        size = len(texts), max(map(len, texts))
        tokens = torch.zeros(size, dtype=torch.int64, device="cpu")
        supervised = torch.zeros(size, dtype=torch.bool, device="cpu")
        widths = list(map(target.feature_size, drafter.taps))
        features = torch.zeros((*size, sum(widths)), dtype=self._dtype, device=target.device)
        target_kv = empty_target_kv(target, drafter.target_kv_layers, *size)
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text.tokens
            supervised[row, text.prompt_length : len(text)] = True
            read = slice(len(text) - 1)
            if widths:
                features[row, read] = torch.cat([text.taps[tap] for tap in drafter.taps], dim=1)
            for layer, into in target_kv.items():
                into.keys[row, :, read], into.values[row, :, read] = text.kv[layer]
        tokens = upload(tokens, target.device)
        final = torch.cat([text.at_answer(target.layer_count) for text in texts])
        answers = Answers(distiller, tokens, supervised, final)
        return TrainingBatch(tokens, features, upload_mask(supervised, target.device), answers, target_kv=target_kv)

    def statistics(self, drafter: Drafter) -> Statistics:
        """The statistics of the answers in the buffer."""
        target = self._target
        answers = torch.cat([text.tokens[text.prompt_length :] for text in self.texts])
        output_rms = self._rms(target.layer_count)
        feature_rms = torch.cat([output_rms[:0], *map(self._rms, drafter.taps)])
        counts = answers.bincount(minlength=target.vocab_size)
        return Statistics(counts, feature_rms, output_rms, self._sample(drafter))

    def _sample(self, drafter: Drafter) -> tuple[Tensor, Tensor] | None:
        """Tokens and the taps at them. Prompts count too, since a few answers alone hold too few distinct tokens."""
        if not drafter.taps:
            return None
        tokens, features = [], []
        most = math.ceil(_SAMPLED_ROWS / len(self.texts))
        for text in self.texts:
            end = len(text) - 1
            rows = slice(max(end - most, 1), end)  # the first state is an attention sink, far larger than the others
            tokens.append(text.tokens[rows])
            features.append(torch.cat([text.taps[tap][rows] for tap in drafter.taps], dim=1))
        return torch.cat(tokens), torch.cat(features).cpu()

    def _rms(self, tap: int) -> Tensor:
        states = torch.cat([text.at_answer(tap) for text in self.texts]).double()
        return states.square().mean(0).sqrt().to(self._dtype)
