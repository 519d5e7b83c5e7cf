"""The mbarriers through which producer warps pass stages of shared memory to consumer warps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier


class Barriers(NamedTuple):
    """The two mbarriers of each stage of a buffer."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class PipelineState(NamedTuple):
    """A warp's position in a buffer of stages."""

    stage: gl.tensor
    phase: gl.tensor
    """0 or 1. It flips each time that `stage` wraps around."""


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr) -> Barriers:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    return Barriers(full, empty)


@gluon.jit
def initial_state() -> PipelineState:
    return PipelineState(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def producer_acquire(barriers: Barriers, state: PipelineState) -> None:
    """Wait until the consumers have released the stage."""
    mbarrier.wait(barriers.empty.index(state.stage), state.phase ^ 1)


@gluon.jit
def producer_commit(barriers: Barriers, state: PipelineState) -> PipelineState:
    """Mark the stage full once each producer thread's copies land, and return the next state."""
    async_copy.mbarrier_arrive(barriers.full.index(state.stage))
    mbarrier.arrive(barriers.full.index(state.stage))
    return _next_state(barriers, state)


@gluon.jit
def consumer_wait(barriers: Barriers, state: PipelineState) -> None:
    """Wait until the stage is full."""
    mbarrier.wait(barriers.full.index(state.stage), state.phase)


@gluon.jit
def consumer_release(barriers: Barriers, state: PipelineState) -> PipelineState:
    """Mark the stage empty, and return the next state.

    One thread does so for all: the compiler puts a barrier among the consumer warps before this.
    """
    mbarrier.arrive(barriers.empty.index(state.stage))
    return _next_state(barriers, state)


@gluon.jit
def _next_state(barriers: Barriers, state: PipelineState) -> PipelineState:
    wraps = state.stage == barriers.full.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(gl.int32))
