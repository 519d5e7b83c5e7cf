"""Makes the card at hand behave a little like another. Neither changes its clocks or its memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.sparse.config import KernelConfig
from sglang_wavefill.planner.devices import SM90, SM120, Gpu

GREEN_CONTEXT_GRAIN = 8
# From this many registers per thread, two CTAs of eight warps no longer fit an SM.
LONE_CTA_REGISTERS = 136
_CONTEXTS: list[Any] = []  # A stream dies with its context.


def confine(gpu: Gpu, device: torch.device, sms: int) -> Gpu:
    """Run this thread's later kernels on only `sms` SMs, in a CUDA green context."""
    from torch.cuda.green_contexts import GreenContext

    if sms % GREEN_CONTEXT_GRAIN or sms > gpu.sms:
        raise BadInput(f"--confine must be a multiple of {GREEN_CONTEXT_GRAIN}, up to {gpu.sms}")
    _CONTEXTS.append(GreenContext.create(num_sms=sms, device_id=device.index))
    torch.cuda.synchronize()
    torch.cuda.set_stream(_CONTEXTS[-1].Stream())
    return replace(gpu, name=f"{gpu.name}, confined", sms=sms)


def as_sm120(gpu: Gpu) -> Gpu:
    """Describe an sm90 card to the planner as if it had sm120's limits."""
    if gpu.architecture != SM90:
        raise BadInput(f"--as-sm120 is for an sm90 card, not {gpu}")
    return replace(gpu, name=f"{gpu.name}, held to the limits of", architecture=SM120)


def one_to_an_sm(configs: Sequence[KernelConfig]) -> list[KernelConfig]:
    """Raise each config's register limit so that an sm90 SM holds one CTA, as an sm120 SM does.

    On sm120 it is shared memory that leaves room for only one.
    """
    return [replace(v, max_registers=max(v.max_registers, LONE_CTA_REGISTERS)) for v in configs]
