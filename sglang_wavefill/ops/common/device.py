"""Describes the actual card to the planner."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.planner.devices import ARCHITECTURES, GPUS, Gpu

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
    # An integrated GPU may report no memory clock, and the GB10 is the one that we support.
    bandwidth = bandwidth or GPUS["gb10"].gigabytes_per_second
    return gpu_of(torch.cuda.get_device_properties(index), bandwidth)


def gpu_of(card: Any, gigabytes_per_second: float) -> Gpu:
    """Return a `Gpu` from torch's device properties, or raise `Unsupported` for another card."""
    name = f"sm{card.major}{card.minor}"
    if name not in ARCHITECTURES:
        raise Unsupported(f"{card.name} is {name}, not one of {', '.join(ARCHITECTURES)}")
    return Gpu(card.name, ARCHITECTURES[name], card.multi_processor_count, gigabytes_per_second)


def on_device(device: torch.device) -> torch.cuda.device:
    """Return a context in which `device` is the current one, on which Triton launches."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)
