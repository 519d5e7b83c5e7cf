"""Describes the actual card to the planner."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.planner.devices import ARCHITECTURES, GPUS, SM121, Gpu

from .triton_utils import INTERPRETED


@cache
def describe_gpu(device: torch.device, sm_count: int | None = None) -> Gpu:
    """Return the planner's description of `device`, with `sm_count` SMs if that is given.

    Triton's interpreter is described as an H100.
    """
    gpu = replace(GPUS["h100"], name="Triton's interpreter") if INTERPRETED else _query_gpu(device)
    return gpu if sm_count is None else replace(gpu, sms=sm_count)


def _query_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        raise Unsupported(
            f"{device} is not an NVIDIA GPU (a CPU needs TRITON_INTERPRET=1, before import)"
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    memory = triton.runtime.driver.active.utils.get_device_properties(index)
    bandwidth = 2 * memory["mem_clock_rate"] * memory["mem_bus_width"] / 8e6
    return gpu_of(torch.cuda.get_device_properties(index), bandwidth)


def gpu_of(card: Any, gigabytes_per_second: float) -> Gpu:
    """Return a `Gpu` from torch's device properties, or raise `Unsupported` for another card."""
    name = f"sm{card.major}{card.minor}"
    if name not in ARCHITECTURES:
        raise Unsupported(f"{card.name} is {name}, not one of {', '.join(ARCHITECTURES)}")
    # The GB10 is integrated, and may report no memory clock, or its data rate as one. A race takes
    # a card that reads at under half of this figure to be busy.
    if name == SM121.name or not gigabytes_per_second:
        gigabytes_per_second = GPUS["gb10"].gigabytes_per_second
    return Gpu(card.name, ARCHITECTURES[name], card.multi_processor_count, gigabytes_per_second)


def on_device(device: torch.device) -> torch.cuda.device:
    """Return a context in which `device` is the current one, on which Triton launches."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)
