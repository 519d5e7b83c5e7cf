"""Checks and then times our kernel, each stock baseline and the read floor, on one case."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from sglang_wavefill.errors import Unsupported, WrongKernel
from sglang_wavefill.log import one_line
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.selftest import TOLERANCE
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.settings import Settings

from . import emulate
from .results import OURS, READ_FLOOR, Timed
from .timing import LAYERS, Call, Timer, copies_for, current_device, read_all, settle_driver

OPS = "sglang.kernels.ops.attention"
FLASHINFER_WORKSPACE_BYTES = 384 << 20
FIXED_TARGETS = (256, 512)
RESOLUTION_US = 0.01
# This is looser than ours, because some round q to FP8. It catches a baseline called wrongly.
BASELINE_TOLERANCE = 0.1
# A provider maps a kernel's name to a function that gives its error, and its call for each layer.
Provider = Callable[[str], tuple[Callable[[], float], Sequence[Call]]]


class Inputs(Protocol):
    """A case's tensors. A kernel is a function that takes one layer's share of them."""

    @property
    def case(self) -> object: ...

    def error_of(self, kernel: Any, /) -> float: ...

    def calls(self, kernel: Any, /) -> list[Call]: ...


def require_architecture(major: int, name: str) -> None:
    """Raise `Unsupported` unless the GPU's compute capability has this major number."""
    if torch.cuda.get_device_capability()[0] != major:
        raise Unsupported(f"its kernel is for {name}")


def require_right(who: str, error: float, tolerance: float, case: object) -> None:
    """Raise `Unsupported` if a kernel's error is past the tolerance, so that it is never timed."""
    if error > tolerance:
        raise Unsupported(f"{who} is wrong by {error:.2g} on {case}")


def require_ours_right(error: float, case: object, launch: object) -> None:
    """Raise `WrongKernel` if one of our launches is past our tolerance."""
    if error > TOLERANCE:
        raise WrongKernel(f"our kernel ({launch}) is wrong by {error:.2g} on {case}")


class BenchmarkRunner:
    """Times kernels on the current GPU, and records those that had to be skipped."""

    def __init__(
        self, settings: Settings, baselines: Sequence[str], confine: int | None = None
    ) -> None:
        self.device = current_device()
        self.gpu, self.overrides = describe_gpu(self.device, settings.sm_count), settings.overrides
        if confine:
            settle_driver()  # Its streams are not the green context's.
            self.gpu = emulate.confine(self.gpu, self.device, confine)
        self.baselines = list(baselines)
        self.skipped: dict[str, str] = {}
        self._timer = Timer()

    def time(self, layers: Sequence[Call]) -> float:
        """Return the median microseconds of one call, given a call for each layer."""
        return max(round(self._timer.microseconds(layers), 2), RESOLUTION_US)

    def time_if_right(self, inputs: Inputs, kernel: object, who: str, tolerance: float) -> float:
        require_right(who, inputs.error_of(kernel), tolerance, inputs.case)
        return self.time(inputs.calls(kernel))

    def time_or_skip(self, inputs: Inputs, kernel: object, name: str) -> float | None:
        """Time a kernel of ours. One that is wrong or does not compile is skipped from then on."""
        if name in self.skipped:
            return None
        try:
            return self.time_if_right(inputs, kernel, "our kernel", TOLERANCE)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's failures share no narrower base.
            self.skip(name, failure)
            return None

    def skip(self, name: str, failure: Exception) -> str:
        """Record that a kernel failed, and return the reason.

        Raises `Unsupported` after a fault that CUDA never recovers from.
        """
        self.skipped.setdefault(name, reason := one_line(failure))
        try:
            torch.zeros(1, device=self.device).item()
        except RuntimeError:
            raise Unsupported(f"{name} left the GPU unusable: {reason}") from None
        return reason

    def run_case(
        self, provider: Provider, key_bytes: int, case: object, rivals: Sequence[str] = ()
    ) -> Timed:
        """Check and time ours, each baseline and these `rivals`, then a read of `key_bytes`."""
        us: dict[str, float] = {}
        errors: dict[str, float] = {}
        skipped: dict[str, str] = {}

        def measure(name: str, who: str, tolerance: float) -> None:
            error_of, layers = provider(name)
            error = error_of()
            require_right(who, error, tolerance, case)
            us[name], errors[name] = self.time(layers), round(error, 5)

        measure(OURS, "our kernel", TOLERANCE)
        for name in (*self.baselines, *rivals):
            try:
                measure(name, "it", BASELINE_TOLERANCE)
            except Exception as failure:  # Whatever another library raises, the rest goes on.
                skipped[name] = self.skip(name, failure)
        words = ceil_div(key_bytes, 64) * 16
        zeros = torch.zeros(copies_for(key_bytes), words, dtype=torch.int32, device=self.device)
        us[READ_FLOOR] = self.time(
            [partial(read_all, zeros[i % len(zeros)]) for i in range(LAYERS)]
        )
        return Timed(us=us, relative_error=errors, skipped=skipped or None)
