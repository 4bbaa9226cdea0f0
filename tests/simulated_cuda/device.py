"""One simulated card: its properties, its counters, and what a wait for it means."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from .copies import CopiesInFlight
from .graphs import Graph
from .memory import Memory, storage_of
from .state import DeviceFault, thread
from .streams import Event, Progress, Stream

# By compute capability: a card that has it, its multiprocessors, and the KiB of shared memory that a block may have.
CARDS = {
    (7, 5): ("T4", 40, 64),
    (8, 0): ("A100", 108, 163),
    (8, 6): ("RTX 3090", 82, 99),
    (8, 9): ("RTX 4090", 128, 99),
    (9, 0): ("H100", 132, 227),
    (10, 0): ("B200", 148, 227),
    (12, 0): ("RTX 5090", 170, 99),
}


@dataclass
class Counts:
    """What has happened since the device was switched on, or since `Gpu.reset_counts`."""

    captures: int = 0
    replays: int = 0
    variants: int = 0  # of Triton kernels, that a GPU would have compiled
    launches: int = 0  # of Triton kernels, outside graphs
    ops: int = 0  # of torch on the device, outside graphs. Views and `empty` launch nothing, and do not count.
    waits: int = 0  # of the host for the device
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    variants_by_kernel: Counter = field(default_factory=Counter)
    waits_by_cause: Counter = field(default_factory=Counter)


class Gpu:
    """finished  what the host knows the device to have done.
    tape      the `Tape` that takes a description of all work, or None.
    """

    def __init__(self, memory, capability):
        if capability not in CARDS:
            raise ValueError(f"no simulated card has the compute capability {capability}: choose from {list(CARDS)}")
        self.capability, self.memory, self.counts = capability, Memory(memory), Counts()
        self.Stream, self.Event, self.Graph = (
            type(kind.__name__, (kind,), {"gpu": self}) for kind in (Stream, Event, Graph)
        )
        self.default_stream = self.Stream()
        self.copies, self.finished = CopiesInFlight(), Progress()
        self.is_on, self.sync_debug_mode, self.tape = True, 0, None
        self.global_capture = None  # the graph being captured, if it forbids other threads to wait too
        self._queued = Progress()

    @property
    def properties(self):
        name, processors, shared_kib = CARDS[self.capability]
        return SimpleNamespace(
            name=f"simulated {name}",
            major=self.capability[0],
            minor=self.capability[1],
            total_memory=self.memory.total,
            multi_processor_count=processors,
            shared_memory_per_block_optin=shared_kib * 1024,
            warp_size=32,
            memory_clock_rate=2_619_000,  # kHz, and bits: an H100's. transformers picks its experts' matmul by them
            memory_bus_width=5120,
        )

    def reset_counts(self):
        self.counts = Counts()
        return self.counts

    def current_stream(self):
        return thread.stream or self.default_stream

    def allocate(self, storage):
        if thread.capture is None:
            self.memory.allocate(storage)
        else:
            thread.capture.allocate(storage)

    def enqueue(self, used, written):
        """Note work on these tensors in the current stream. It must come after the work that last wrote them."""
        return self.enqueue_storages(map(storage_of, used), map(storage_of, written))

    def enqueue_storages(self, used, written):
        stream = self.current_stream()
        for storage in used:
            write = storage.allocation.last_write if hasattr(storage, "allocation") else None
            if write is None or write.stream is stream or write.stream.gpu is not self:
                continue
            if not stream.progress.includes(write) and not self.finished.includes(write):
                raise DeviceFault("a stream uses a tensor without having waited for the stream that wrote it")
        moment = stream.advance()
        self._queued[stream] = moment.place
        for storage in written:
            if hasattr(storage, "allocation"):
                storage.allocation.last_write = moment
        return moment

    def wait(self, cause, progress=None, *, debugged=True):
        """The host waits, by default for the current stream. `debugged`: whether the sync debug mode sees it."""
        if debugged and self.sync_debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        if debugged and self.sync_debug_mode == 1:
            warnings.warn(f"called a synchronizing CUDA operation ({cause})", stacklevel=2)
        self.refuse_in_capture(cause)
        self.counts.waits += 1
        self.counts.waits_by_cause[cause] += 1
        self.learn(self.current_stream().progress if progress is None else progress)

    def synchronize(self):
        self.wait("synchronize", self._queued, debugged=False)

    def learn(self, progress):
        self.finished.merge(progress)
        self.copies.finish(self.finished)

    def refuse_in_capture(self, cause):
        if (graph := thread.capture or self.global_capture) is not None:
            graph.invalidated = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
