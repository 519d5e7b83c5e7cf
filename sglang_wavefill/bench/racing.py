"""What each operation's race is given: the card, a timer that takes turns, and the limits."""

from collections.abc import Callable, Mapping, Sequence

from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.entries.base import Entry

from .runner import RESOLUTION_US, BenchmarkRunner
from .timing import Call, Key

# Contexts are shortened until a case's keys fit in this, so that a race fits beside a KV cache.
MAX_KEY_BYTES = 512 << 20
RaceAt = Callable[[int], Entry]
"""Runs one race at a batch size. It raises if either side cannot run, or is wrong."""


class RaceBench(BenchmarkRunner):
    """Times our launches, as planned for `gpu` and with no pins, against a stock kernel.

    A `thorough` race, which `wavefill tune` runs, tries more launches.
    """

    def __init__(self, gpu: Gpu, thorough: bool) -> None:
        self.settings = Settings.model_construct(sm_count=gpu.sms)
        super().__init__(self.settings, ())
        self.as_sm120 = gpu.architecture != self.gpu.architecture
        """Whether an sm90 card stands in for an sm120 one."""
        self.gpu, self.thorough = gpu, thorough

    def in_turns(
        self, contenders: Mapping[Key, Sequence[Call]], heat: bool = False
    ) -> dict[Key, float]:
        """Return the microseconds of one call of each contender, given a call for each layer."""
        times = self._timer.in_turns(contenders, heat)
        return {key: max(round(us, 2), RESOLUTION_US) for key, us in times.items()}

    def is_busy(self) -> bool:
        """Return whether other work shares the GPU, by time slices or side by side."""
        short, long = self._timer.read_rates()
        return long < 0.85 * short or long < 0.5 * self.gpu.gigabytes_per_second
