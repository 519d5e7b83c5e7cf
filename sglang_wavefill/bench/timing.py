"""Times calls as a model's layers make them: one after another, in a CUDA graph, from cold."""

import gc
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

Call = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

LAYERS = 12
REPLAYS = 5
# A heat only picks finalists from many launches, so it times each more briefly.
HEAT_LAYERS, HEAT_REPLAYS = 4, 3
HEAT_CUTOFF = 1.3  # A launch that takes this many times the fastest is not timed again.
SETTLING_STREAMS = 40
EVICTOR_BYTES = 256 << 20  # This is twice the largest L2 of any supported card.

WORDS_PER_CTA = 4_096
# So many reads of the evictor outlast several of the time slices in which processes share a GPU.
PROBE_READS = 128


def copies_for(key_bytes: int) -> int:
    """Return how many copies of the keys the layers must cycle through, to find L2 cold."""
    return min(LAYERS, triton.cdiv(2 * EVICTOR_BYTES, max(key_bytes, 1)))


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@cache
def settle_driver() -> None:
    """Use many streams once, so that the driver's launch times stop changing.

    Until then its launches are faster, and unevenly so. A process's first graphs gain 0.35 us a
    kernel and dependent launches 0.7, which would favour ours.
    """
    cell = torch.zeros(1, device="cuda")
    for _ in range(SETTLING_STREAMS):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            cell.add_(0)
    torch.cuda.synchronize()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection, because freeing another graph would break a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _idle() -> None:
    """Launch nothing, so that a graph of such calls holds only the separators."""


class Timer:
    """Times calls by replaying them in a CUDA graph, after evicting L2.

    A tiny kernel stands between calls, so that none overlap. Its time is subtracted.
    """

    def __init__(self) -> None:
        settle_driver()
        self._evictor = torch.ones(EVICTOR_BYTES // 4, dtype=torch.int32, device="cuda")
        self._separator = torch.zeros(1, device="cuda")
        stream = torch.cuda.current_stream()  # The default one cannot be captured.
        self._stream = torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
        self._last_graph: torch.cuda.CUDAGraph | None = None
        self._idle_ms = {
            layers: statistics.median(self._replay_ms([self._capture([_idle] * layers)] * REPLAYS))
            for layers in (LAYERS, HEAT_LAYERS)
        }
        self._probe = self._capture([partial(read_all, self._evictor)] * PROBE_READS)

    def microseconds(self, layers: Sequence[Call]) -> float:
        """Return the median time of a call. Each of the `LAYERS` must find its pages cold."""
        return self.in_turns({0: layers})[0]

    def in_turns(
        self, contenders: Mapping[Key, Sequence[Call]], heat: bool = False
    ) -> dict[Key, float]:
        """Return each contender's `microseconds`. They take turns, so a drift affects all alike."""
        layers = HEAT_LAYERS if heat else LAYERS
        graphs = (self._capture(calls[:layers]) for calls in contenders.values())
        spans = self._heat_ms(graphs) if heat else self._replay_ms([*graphs])
        per_call = ((ms - self._idle_ms[layers]) * 1e3 / layers for ms in spans)
        return dict(zip(contenders, per_call, strict=True))

    def read_rates(self) -> tuple[float, float]:
        """Return the GB/s of one short read and of a long run of them, which others interrupt."""
        (short_ms,) = self._replay_ms([self._capture([partial(read_all, self._evictor)])])
        start, stop = self._replay(self._probe)
        torch.cuda.synchronize()
        gigabyte_ms = EVICTOR_BYTES / 1e6
        return gigabyte_ms / short_ms, PROBE_READS * gigabyte_ms / start.elapsed_time(stop)

    def _capture(self, layers: Sequence[Call]) -> torch.cuda.CUDAGraph:
        self._separator.add_(1)
        layers[0]()  # Compile, and let a baseline fill its once-per-step schedule.
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which collects garbage on entry and would dominate a sweep.
        with torch.cuda.stream(self._stream), _without_collection():
            # One pool serves every graph, or a sweep's thousands would fill the card.
            graph.capture_begin(self._last_graph.pool() if self._last_graph else None)
            try:
                for call in layers:
                    self._separator.add_(1)
                    call()
                graph.capture_end()
            except Exception:  # A baseline's failure must not leave the stream capturing.
                self._last_graph = None
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
        self._last_graph = graph
        return graph

    def _replay_ms(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
        """Return each graph's median time, over rounds that follow one to warm up."""
        return [statistics.median(times[1:]) for times in self._rounds_ms(graphs, 1 + REPLAYS)]

    def _heat_ms(self, captures: Iterable[torch.cuda.CUDAGraph]) -> list[float]:
        """Time every graph once, and then take the median of a few times for the faster ones."""
        graphs = []
        for graph in captures:
            graph.replay()  # It warms up while the next one is captured.
            graphs.append(graph)
        times = dict(zip(graphs, self._rounds_ms(graphs, 1), strict=True))
        (fastest,) = min(times.values())
        close = [graph for graph, (ms,) in times.items() if ms < HEAT_CUTOFF * fastest]
        for graph, more in zip(close, self._rounds_ms(close, HEAT_REPLAYS - 1), strict=True):
            times[graph] += more
        return [*map(statistics.median, times.values())]

    def _rounds_ms(self, graphs: Sequence[torch.cuda.CUDAGraph], count: int) -> list[list[float]]:
        """Replay the graphs in turn, and return each one's time in every round."""
        rounds = [[*map(self._replay, graphs)] for _ in range(count)]
        torch.cuda.synchronize()
        return [
            [float(start.elapsed_time(stop)) for start, stop in spans]
            for spans in zip(*rounds, strict=True)
        ]

    def _replay(self, graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Evict by reading, because dirty lines would be written back on our time.
        self._evictor.max()
        start.record()
        graph.replay()
        stop.record()
        return start, stop


@triton.jit
def _read(words: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + offsets, offsets < count, 0)
    tl.store(words + offsets, 0, values == -1)  # Never true, but it keeps the load.


def read_all(zeros: Tensor) -> None:
    """Read every byte of `zeros`, which is int32 with a length that is a multiple of 16."""
    _read[(triton.cdiv(len(zeros), WORDS_PER_CTA),)](zeros, len(zeros), BLOCK=WORDS_PER_CTA)
