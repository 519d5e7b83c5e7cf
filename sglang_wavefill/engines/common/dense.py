"""What a dense backend needs in any engine: routes, a checked decoder, and reports of its work."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import logger
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.decoder import DenseDecoder, MetadataBuffers
from sglang_wavefill.ops.dense.params import HALVES, KernelKey
from sglang_wavefill.ops.dense.plan import DensePlan, cost_of_overrides
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.dense import batches_up_to
from sglang_wavefill.settings import Settings
from sglang_wavefill.status import SHARING_REPORT_S

from .dense_routes import NO_RACE, DenseRoutes
from .report import BackendInfo
from .status import publisher
from .tables import open_tables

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


def served_layers(
    layers: Iterable[Layer], key_of: Callable[[Layer], KernelKey]
) -> tuple[dict[Layer, KernelKey], dict[Layer, str]]:
    """Return the kernel key of each layer that we can serve, and why we cannot serve each other.

    Those are the layers for which `key_of` raises `Unsupported`. So does this, if they are all.
    """
    keys: dict[Layer, KernelKey] = {}
    lacking: dict[Layer, str] = {}
    for layer in layers:
        try:
            keys[layer] = key_of(layer)
        except Unsupported as error:
            lacking[layer] = str(error)
    if not keys:
        reasons = "; ".join(dict.fromkeys(lacking.values()))
        raise Unsupported(reasons or "the model has no attention layer that decodes")
    return keys, lacking


def open_routes(
    keys: Mapping[Layer, KernelKey], races: Sequence[Race],
    stock_is_triton: Callable[[Layer], bool], max_requests: int, device: torch.device,
    settings: Settings,
) -> DenseRoutes:  # fmt: skip
    """Return the routes of the layers that we can serve, racing whatever the tables lack."""
    gpu = describe_gpu(device, settings.sm_count)
    tuned_tables = open_tables(races, gpu, device, settings)
    for spec in {key.spec for key in keys.values()} - {race.spec for race in races}:
        logger.info(f"wavefill race: {spec} is left out, because we lack its stock call")
        tuned_tables.keep_routes_against(spec, NO_RACE)
    triton_specs = {key.spec for layer, key in keys.items() if stock_is_triton(layer)}
    return DenseRoutes(gpu, settings.overrides, tuned_tables, max_requests, triton_specs)


def choose_layers(
    keys: Mapping[Layer, KernelKey], routes: DenseRoutes
) -> tuple[dict[Layer, KernelKey], dict[Layer, str]]:
    """Return the key of each layer that is ours at some batch size, and why no other is."""
    reasons = {spec: routes.why_stock(spec) for spec in {key.spec for key in keys.values()}}
    slower = {layer: reason for layer, key in keys.items() if (reason := reasons[key.spec])}
    return {layer: key for layer, key in keys.items() if layer not in slower}, slower


def build_decoder(
    keys: Mapping[Layer, KernelKey], stock_layers: Mapping[Layer, str], routes: DenseRoutes,
    device: torch.device, stock_name: str,
) -> tuple[DenseDecoder, BackendInfo]:  # fmt: skip
    """Build and check a decoder for the `keys` whose layers are not stock, and describe it.

    Raises `Unsupported` if the check fails.
    """
    served = [*dict.fromkeys(key.spec for key in keys.values())]
    ours = dict.fromkeys(key for layer, key in keys.items() if layer not in stock_layers)
    specs = [key.spec for key in ours]
    decoder = (DenseDecoder if ours else _UnusedDecoder)(
        specs or served, device, gpu=routes.gpu, overrides=routes.overrides_for(specs),
        tuned_tables=routes, triton_specs=routes.triton_specs,
    )  # fmt: skip
    # The host reads pinned memory without waiting. A server's decoder outlives all its kernels.
    decoder.key_counts = torch.zeros(
        2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
    )
    if ours:
        decoder.check(ours)
        description = f"{' and '.join(map(str, decoder.specs))} within {stock_name}"
        description += ", sharing prefixes" * decoder.overrides.share_prefixes
    else:
        description = f"no layer (stock runs them all, in {stock_name})"
        for batch in batches_up_to(routes.max_requests):  # No step will come to us and say so.
            publisher.set_plans(batch, [decoder.plan(batch, spec) for spec in served])
    tables = routes.tuned_tables.describe(served, routes.overrides)
    counts = Counter(stock_layers.values())
    return decoder, BackendInfo(
        description, decoder.specs, cost_of_overrides, tables=tables, stock_layers=counts
    )


class _UnusedDecoder(DenseDecoder):
    """The decoder of a rank whose every route is stock. It is reported, and takes no memory."""

    def _scratch_bytes(self) -> int:
        return 0


def plan_step(decoder: DenseDecoder, batch: int, spec: DenseSpec, graphed: bool) -> DensePlan:
    """Return the decoder's plan, but without sharing for a small step that is not in a graph.

    Such a step is bound by the host, to which sharing only adds launches.
    """
    plan = decoder.plan(batch, spec)
    return plan if graphed or batch >= MIN_EAGER_SHARING_BATCH else plan.unshared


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
