"""Times calls as a model's layers make them: one after another, in a CUDA graph, from cold."""

import statistics
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

LAYERS = 12
REPLAYS = 5
EVICTOR_BYTES = 256 << 20  # Twice the largest L2 of any supported card.


class Timer:
    """A tiny kernel stands between calls, so that none overlap. Its time is subtracted."""

    def __init__(self) -> None:
        self._evictor = torch.ones(EVICTOR_BYTES // 4, dtype=torch.int32, device="cuda")
        self._separator = torch.zeros(1, device="cuda")
        self._stream = torch.cuda.Stream()
        idle = [lambda: None] * LAYERS
        self._idle_ms = statistics.median(self._replay_ms(idle) for _ in range(REPLAYS))

    def microseconds(self, layers: Sequence[Call]) -> float:
        """The median time of one call. Each of the `LAYERS` calls must read its own pages."""
        return (self._replay_ms(layers) - self._idle_ms) * 1e3 / LAYERS

    def _replay_ms(self, layers: Sequence[Call]) -> float:
        self._separator.add_(1)
        layers[0]()  # Compile, and let a rival fill its once-per-step schedule.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which collects garbage on entry and would dominate a sweep.
        with torch.cuda.stream(self._stream):
            graph.capture_begin()
            for call in layers:
                self._separator.add_(1)
                call()
            graph.capture_end()

        spans = []
        for _ in range(1 + REPLAYS):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._evictor.max()  # By reading: dirty lines would be written back on our time.
            start.record()
            graph.replay()
            stop.record()
            spans.append((start, stop))
        torch.cuda.synchronize()
        return statistics.median(float(start.elapsed_time(stop)) for start, stop in spans[1:])
