"""What a dense backend needs in any engine: a checked decoder, and reports of its work."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.decoder import DenseDecoder, MetadataBuffers
from sglang_wavefill.ops.dense.params import HALVES, KernelKey
from sglang_wavefill.ops.dense.plan import (
    DensePlan,
    cost_of_overrides,
    plan_dense,
    require_dense_route,
)
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.settings import Settings
from sglang_wavefill.status import SHARING_REPORT_S

from .report import BackendInfo
from .status import publisher

MIN_EAGER_SHARING_BATCH = 64
Layer = TypeVar("Layer", bound=Hashable)


def require_half(dtype: torch.dtype) -> None:
    if dtype not in HALVES:
        raise Unsupported(f"the model runs in {dtype}, not bfloat16 or float16")


def served_spec(
    heads: tuple[int, int], dims: tuple[int, int], mla: bool, fp8: bool, window: int,
    tokens: int = 1,
) -> DenseSpec:  # fmt: skip
    """Return a layer's spec, or raise `Unsupported` if our kernels lack its shape.

    `heads` counts query and KV heads, and `dims` the columns of keys and values. `window` is in
    tokens, with 0 for none.
    """
    try:
        return DenseSpec(*heads, *dims, mla, fp8, window, tokens)
    except ValueError as error:
        raise Unsupported(f"the model's attention has a shape that we lack: {error}") from None


def choose_layers(
    layers: Iterable[Layer], key_of: Callable[[Layer], KernelKey],
    stock_is_triton: Callable[[Layer], bool], device: torch.device, settings: Settings,
) -> tuple[dict[Layer, KernelKey], dict[Layer, str]]:  # fmt: skip
    """Return the kernel key of each layer that we serve, and why each of the others stays stock.

    A layer stays stock if `key_of` raises `Unsupported` for it, or if stock is the faster for its
    spec. Raises `Unsupported` if that leaves us none.
    """
    gpu, force_ours = describe_gpu(device, settings.sm_count), settings.overrides.force_ours
    ours: dict[Layer, KernelKey] = {}
    stock: dict[Layer, str] = {}
    for layer in layers:
        try:
            key = key_of(layer)
            require_dense_route(gpu, key.spec, force_ours, stock_is_triton(layer))
            ours[layer] = key
        except Unsupported as error:
            stock[layer] = str(error)
    if not ours:
        reasons = "; ".join(dict.fromkeys(stock.values()))
        raise Unsupported(reasons or "the model has no attention layer that decodes")
    return ours, stock


def build_decoder(
    device: torch.device, keys: Collection[KernelKey], settings: Settings, stock_name: str,
    stock_layers: Mapping[Layer, str],
) -> tuple[DenseDecoder, BackendInfo]:  # fmt: skip
    """Build a decoder and check it for each kernel key, and describe it for the log.

    `keys` and `stock_layers` come from `choose_layers`. Raises `Unsupported` if the check fails.
    """
    gpu, overrides = describe_gpu(device, settings.sm_count), settings.overrides
    decoder = DenseDecoder([key.spec for key in keys], device, gpu=gpu, overrides=overrides)
    # The host reads pinned memory without waiting. A server's decoder outlives all its kernels.
    decoder.key_counts = torch.zeros(
        2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
    )
    decoder.check(keys)
    specs = " and ".join(map(str, decoder.specs))
    description = f"{specs} within {stock_name}" + ", sharing prefixes" * overrides.share_prefixes
    counts = Counter(stock_layers.values())
    return decoder, BackendInfo(description, decoder.specs, cost_of_overrides, stock_layers=counts)


def plan_step(decoder: DenseDecoder, batch: int, spec: DenseSpec, graphed: bool) -> DensePlan:
    """Return the decoder's plan, but without sharing for a small step that is not in a graph.

    Such a step is bound by the host, to which sharing only adds launches.
    """
    if graphed or batch >= MIN_EAGER_SHARING_BATCH:
        return decoder.plan(batch, spec)
    return plan_dense(decoder.gpu, spec, batch, decoder.overrides.unshared)


def report_buffers(all_buffers: Iterable[MetadataBuffers], batch: int) -> None:
    """Log the memory that the index lists of CUDA graphs up to `batch` take."""
    size = sum(buffers.kv_indices.nbytes for buffers in all_buffers)
    logger.info(f"wavefill index lists: {size / 2**20:.1f} MiB, for graphs up to batch {batch}")


class SharingReport:
    """Copies a decoder's counts of keys into the status, without waiting for the device."""

    def __init__(self, decoder: DenseDecoder) -> None:
        self._counts, self._due = decoder.key_counts, 0.0
        self._shares = decoder.overrides.share_prefixes

    def note_step(self) -> None:
        if self._shares and (now := time.monotonic()) >= self._due:
            self._due = now + SHARING_REPORT_S
            publisher.set_sharing(*self._counts.tolist())
