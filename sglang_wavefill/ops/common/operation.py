"""The contract that every operation follows, and what its classes share.

    plan = operation.plan(batch)            # On the host, once for each batch size.
    meta = operation.prepare(plan, ...)     # On the device, once for each step.
    out = operation.run(meta, ...)          # For each layer.

A plan depends only on shapes, so a CUDA graph can freeze it. All that depends on lengths is in
`meta`, which the caller holds. Engines, benchmarks and the public functions all call these three.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import count
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides

from .device import on_device
from .selftest import gluon_or_portable
from .triton_utils import INTERPRETED
from .validate import expect_gpu, expect_int

SpecT = TypeVar("SpecT", bound=Hashable)
KeyT = TypeVar("KeyT", bound=Hashable)
MAX_BATCH = 1 << 20  # It keeps the kernels' 32-bit arithmetic exact.

# A custom operator takes only tensors and numbers, so it finds its object by a number.
BY_HANDLE: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = count()


class Operation(Generic[SpecT, KeyT]):
    """Holds an operation's layer shapes and device, and records which binaries are checked.

    A key, of type `KeyT`, names the binaries that one kind of call launches.
    """

    spec_type: type[SpecT]

    def __init__(
        self, spec: SpecT | Sequence[SpecT], device: torch.device | str, *, selftest: bool = True,
        gpu: Gpu | None = None, overrides: Overrides = NO_OVERRIDES,
    ) -> None:  # fmt: skip
        spec_fields = fields(self.spec_type)  # type: ignore[arg-type]
        self._spec_numbers = {f.name: f.type for f in spec_fields if f.type in (int, bool)}
        given = spec if isinstance(spec, list | tuple) and spec else [spec]
        self.specs = list(dict.fromkeys(map(self._expect_spec, given)))
        self.device = _resolve(device)
        self.gpu, self.overrides = gpu or expect_gpu("device", self.device), overrides
        self._on_device = on_device(self.device)  # Made once, because that is most of its cost.
        self.use_gluon = not INTERPRETED
        self._selftest = selftest
        self._errors: dict[KeyT, float] = {}
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a copy its own handle, or compiled code would run the original."""
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        self._handle = next(_handles)
        BY_HANDLE[self._handle] = self

    @property
    def checked_error(self) -> float:
        """The worst relative error that the self-test has seen."""
        return max(self._errors.values(), default=0.0)

    def check(self, keys: Iterable[KeyT]) -> None:
        """Compile and self-test these keys' binaries now, and not at their first `run`.

        Raises `Unsupported` if one is wrong or does not compile.
        """
        keys = list(keys)
        self.use_gluon, self._errors = gluon_or_portable(
            lambda use_gluon: {key: self._measure_error(key, use_gluon) for key in keys},
            self.overrides,
        )

    def _measure_error(self, key: KeyT, use_gluon: bool) -> float:
        """Return the binaries' worst error against float64, or raise `Unsupported`."""
        raise NotImplementedError

    def _check_once(self, key: KeyT) -> None:
        if self._selftest and key not in self._errors:
            self._errors[key] = self._measure_error(key, self.use_gluon)

    def _expect_spec(self, spec: Any) -> SpecT:
        if not isinstance(spec, self.spec_type):
            raise InvalidArgument(f"spec must be a {self.spec_type.__name__}, not {spec!r}")
        for name in self._spec_numbers:
            expect_int(f"spec.{name}", getattr(spec, name), 0)
        return spec

    def _choose_spec(self, batch: int, spec: SpecT | None) -> SpecT:
        """Validate the arguments of `plan`, and return the spec that it is for."""
        expect_int("batch", batch, 1, MAX_BATCH)
        if spec is None and len(self.specs) == 1:
            return self.specs[0]
        if spec is None or spec not in self.specs:
            raise InvalidArgument(f"spec must be one of {self.specs}, not {spec!r}")
        return spec

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def _identify(self, plan: Any) -> list[int]:
        """Return the numbers from which `recall` finds this object and this plan."""
        # Times 1 makes a bool an int, and leaves a size that the compiler traces symbolic.
        return [self._handle, plan.batch, *[getattr(plan.spec, n) * 1 for n in self._spec_numbers]]


def recall(identity: list[int]) -> tuple[Any, Any]:
    """Return the object and the plan that a custom operator is to run."""
    handle, batch, *values = identity
    operation = BY_HANDLE[handle]
    types = operation._spec_numbers
    changes = {name: types[name](value) for name, value in zip(types, values, strict=True)}
    return operation, operation.plan(batch, replace(operation.specs[0], **changes))


def _resolve(device: torch.device | str) -> torch.device:
    """Return the device with its index, as a tensor on it reports it."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:  # Without CUDA, torch asserts.
        raise InvalidArgument(f"device {device!r} cannot be used: {error}") from None
