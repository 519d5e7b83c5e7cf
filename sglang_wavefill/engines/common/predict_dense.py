"""The steps that both engines share in predicting a dense model's server."""

from collections.abc import Sequence

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.dense import plan as dense
from sglang_wavefill.ops.dense.plan import require_dense_route
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.overrides import overrides_warning
from sglang_wavefill.planner.plan import is_measured, unmeasured_warning

from .check_report import CheckReport, LayerReport
from .predict import ServerConfig, bad_shapes_as_unsupported


def require_dense_dtype(server: ServerConfig) -> None:
    """Raise `Unsupported` for a dense model whose dtype no engine's backend serves."""
    if server.server_args.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")


def dense_specs(
    model: DenseModel, server: ServerConfig, report: CheckReport, *, tp_size: int, fp8: bool,
    tokens: int = 1,
) -> list[DenseSpec]:  # fmt: skip
    """Return the shapes on one rank of the layers that our kernels take, and note them in `report`.

    The other kinds are noted as stock. `fp8` is whether the command asks for an FP8 cache, which
    the checkpoint may do too.
    """
    by_checkpoint = server.server_args.kv_cache_dtype == "auto" and server.checkpoint.fp8_cache
    with bad_shapes_as_unsupported():
        specs, lacking = model.kinds(tp_size, by_checkpoint or fp8, tokens)
    for kind, reason in lacking.items():
        keep_stock(kind, reason, report)
    report.facts["attention"] = f"{' and '.join(map(str, specs))} on each rank"
    report.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    return specs


def keep_stock(kind: str, reason: str, report: CheckReport) -> None:
    """Note that one kind of dense layer stays stock. `route_dense` then fills in its batches."""
    report.layers.append(LayerReport(layer=kind, batches=(1, 1), route="stock", reason=reason))


def route_dense(
    specs: Sequence[DenseSpec], server: ServerConfig, report: CheckReport, *, max_requests: int,
    stock_is_triton: bool,
) -> list[DenseSpec]:  # fmt: skip
    """Add each spec's route to `report`, and return those that are ours.

    Like `choose_layers` in the server, it raises `Unsupported` if there are none.
    """
    gpu, overrides, ours = server.gpu, server.settings.overrides, {}
    for spec in specs:
        try:
            ours[spec] = require_dense_route(gpu, spec, overrides.force_ours, stock_is_triton)
        except Unsupported as error:
            keep_stock(spec.kind, str(error), report)
    stock = report.layers
    if not ours:
        raise Unsupported("; ".join(dict.fromkeys(each.reason for each in stock)))
    specs, batches = [*ours], (1, max_requests)
    report.layers = [
        LayerReport(layer=spec.kind, batches=batches, route="ours", reason=route.reason)
        for spec, route in ours.items()
    ] + [each.model_copy(update={"batches": batches}) for each in stock]
    report.warnings += [f"the {each.layer} layers stay stock: {each.reason}" for each in stock]
    report.scratch_bytes = max(dense.scratch_bound(spec, overrides) for spec in specs)
    if not is_measured(gpu):
        report.warnings.append(unmeasured_warning(gpu, tunable=False))
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, specs, dense.cost_of_overrides))
    return specs
