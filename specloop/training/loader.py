"""Reading the texts of training batches, ahead of the training thread."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from specloop.rollouts.text import Text, storage_dtype
from specloop.target import Target

BATCHES_AHEAD = 2  # each on a thread of its own, so that reading may take twice as long as a pass


class HostBatch(NamedTuple):
    """A batch on the host, padded with 0. Without stored hidden states, `features` and `final` are None.

    tokens      [B, T] int64.
    supervised  [B, T] bool: the answer tokens. The first token of a text is never one.
    lengths     of the texts.
    features    [B, T, taps * H]: the drafter's taps.
    final       [answer tokens, H]: the last hidden state before each answer token.
    """

    tokens: Tensor
    supervised: Tensor
    lengths: list[int]
    features: Tensor | None = None
    final: Tensor | None = None


class Collator:
    """Copies each hidden state once, from its mapped file to its place in a batch.

    For a GPU the batch is pinned, and stays in 16 bits until it has been uploaded. For a CPU it is in `dtype` at once.
    The copies are NumPy's: torch's would start a second OpenMP team, which competes with the training thread's.
    """

    def __init__(self, target: Target, taps: Sequence[int], dtype: torch.dtype) -> None:
        self._taps, self._last_tap = tuple(taps), target.layer_count
        self._sizes = list(map(target.feature_size, taps))
        self._last_size = target.feature_size(target.layer_count)
        self._pinned = target.device.type == "cuda"
        self._stored_dtype = storage_dtype(target)
        self._dtype = self._stored_dtype if self._pinned else dtype

    def __call__(self, texts: Sequence[Text]) -> HostBatch:
        return self.fill(self.allocate(texts), texts)

    def allocate(self, texts: Sequence[Text]) -> HostBatch:
        """All but the values of the hidden states. glibc reuses large blocks for the main thread alone."""
        lengths = list(map(len, texts))
        tokens = np.zeros((len(texts), max(lengths)), dtype=np.int64)
        supervised = np.zeros(tokens.shape, dtype=bool)
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text.tokens.numpy()
            supervised[row, 1 : len(text)] = text.supervised[1:].numpy()
        batch = HostBatch(torch.from_numpy(tokens), torch.from_numpy(supervised), lengths)
        if not all(text.stored for text in texts):
            return batch
        return batch._replace(
            features=self._empty((*tokens.shape, sum(self._sizes)), self._dtype),
            final=self._empty((int(supervised.sum()), self._last_size), self._stored_dtype),
        )

    def fill(self, batch: HostBatch, texts: Sequence[Text]) -> HostBatch:
        """Read the hidden states into a batch from `allocate`. Any thread may do this."""
        if batch.features is None or batch.final is None:
            return batch
        supervised = batch.supervised.numpy()
        finals = batch.final.split(supervised.sum(1).tolist())
        for text, features, answers, final in zip(texts, batch.features, supervised, finals, strict=True):
            known = len(text) - 1
            _bytes_of(features)[known:] = 0
            for tap, columns in zip(self._taps, features.split(self._sizes, dim=1), strict=True):
                _copy(text.mapped(tap), columns[:known])
            last = _bytes_of(text.mapped(self._last_tap))
            before = np.flatnonzero(answers) - 1
            np.take(last, before, axis=0, out=_bytes_of(final), mode="clip")  # the default mode copies twice
        return batch

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pinned)


def _bytes_of(values: Tensor) -> np.ndarray:
    if not values.numel():
        return np.empty((*values.shape[:-1], values.shape[-1] * values.itemsize), dtype=np.uint8)
    return values.view(torch.uint8).numpy()


def _copy(source: Tensor, into: Tensor) -> None:
    if source.dtype == into.dtype:
        np.copyto(_bytes_of(into), _bytes_of(source))
    elif source.dtype == torch.bfloat16:  # NumPy lacks the type, which is the upper half of a float32
        np.left_shift(source.view(torch.uint16).numpy(), 16, out=into.view(torch.uint32).numpy(), dtype=np.uint32)
    else:
        np.copyto(into.numpy(), source.numpy())


class Loader:
    """Yields each of `batches` in order, collated, with `BATCHES_AHEAD` more under way.

    An error is raised where its batch would have been yielded. Leaving the `with` block ends the threads.
    """

    def __init__(self, collator: Collator, batches: Iterable[Sequence[Text]]) -> None:
        self._collator, self._batches = collator, iter(batches)
        self._threads = ThreadPoolExecutor(BATCHES_AHEAD, thread_name_prefix="specloop-loader")
        self._ahead: deque[Future[HostBatch]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._ahead.clear()

    def __iter__(self) -> Iterator[HostBatch]:
        return self

    def __next__(self) -> HostBatch:
        while len(self._ahead) <= BATCHES_AHEAD and (texts := next(self._batches, None)) is not None:
            self._ahead.append(self._threads.submit(self._collator.fill, self._collator.allocate(texts), texts))
        if not self._ahead:
            raise StopIteration
        return self._ahead.popleft().result()
