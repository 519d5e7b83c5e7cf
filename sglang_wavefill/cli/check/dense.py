"""Foresees a GQA, MHA or MLA model's layers, by the planner calls that a server makes."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import Unsupported
from ...planner.dense import plan as dense
from ...planner.dense.layers import DenseLayer
from ...planner.dense.models import DenseModel
from ...planner.dense.routing import require_dense_route
from ...planner.pins import pins_warning
from ...planner.routing import is_measured, unmeasured_warning
from .findings import Findings, LayerFinding
from .prospect import Prospect, shapes_may_be_unserved


def require_plain_layers(model: DenseModel, prospect: Prospect) -> None:
    if prospect.checkpoint.config.attention_chunk_size and model.model_type.startswith("llama4"):
        raise Unsupported("the model has layers with chunked local attention")
    if prospect.served.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")


def dense_layers(
    model: DenseModel, prospect: Prospect, found: Findings, *, sharers: int, fp8: bool,
    tokens: int = 1,
) -> list[DenseLayer]:  # fmt: skip
    """`fp8` is whether the command asks for such a cache."""
    by_checkpoint = prospect.served.kv_cache_dtype == "auto" and prospect.checkpoint.fp8_cache
    with shapes_may_be_unserved():
        layers = model.layers(sharers, by_checkpoint or fp8)
    layers = [replace(layer, tokens=tokens) for layer in layers]
    found.facts["attention"] = f"{' and '.join(map(str, layers))} on each rank"
    found.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    return layers


def route_dense(
    layers: Sequence[DenseLayer], prospect: Prospect, found: Findings, *, most_requests: int,
    stock_is_triton: bool,
) -> None:  # fmt: skip
    gpu, pins = prospect.gpu, prospect.settings.pins
    route = require_dense_route(gpu, layers, pins.force_ours, default_is_triton=stock_is_triton)
    batches = 1, most_requests
    found.layers = [
        LayerFinding(layer=layer.kind, batches=batches, route="ours", reason=route.reason)
        for layer in layers
    ]
    found.scratch_bytes = max(dense.scratch_bound(layer, pins) for layer in layers)
    if not is_measured(gpu):
        found.warnings.append(unmeasured_warning(gpu, tunable=False))
    if str(pins):
        found.warnings.append(pins_warning(pins, gpu, layers, dense.cost_of_pins))
