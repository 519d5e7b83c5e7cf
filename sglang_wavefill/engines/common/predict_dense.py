"""The steps that both engines share in predicting a dense model's server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.dense.plan import cost_of_overrides, scratch_bound
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.overrides import overrides_warning
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.tables.lookup import forecast_tables

from .check_report import CheckReport
from .dense_routes import NO_RACE, DenseRoutes
from .predict import ServerConfig, bad_shapes_as_unsupported, layer_reports


def require_dense_dtype(server: ServerConfig) -> None:
    """Raise `Unsupported` for a dense model whose dtype no engine's backend serves."""
    if server.server_args.dtype in ("float", "float32"):
        raise Unsupported("the model runs in float32, not bfloat16 or float16")


def dense_specs(
    model: DenseModel, server: ServerConfig, report: CheckReport, *, tp_size: int, fp8: bool,
    tokens: int = 1,
) -> tuple[list[DenseSpec], dict[str, str]]:  # fmt: skip
    """Return the shapes on one rank that our kernels take, and why they lack each other kind.

    `fp8` is whether the command asks for an FP8 cache, which the checkpoint may do too.
    """
    by_checkpoint = server.server_args.kv_cache_dtype == "auto" and server.checkpoint.fp8_cache
    with bad_shapes_as_unsupported():
        model.require_plain_attention()
    server.checkpoint.require_known()
    with bad_shapes_as_unsupported():
        specs, lacking = model.kinds(tp_size, by_checkpoint or fp8, tokens)
    report.facts["attention"] = f"{' and '.join(map(str, specs))} on each rank"
    report.facts["attention"] += "; the checkpoint asks for its FP8 cache" * by_checkpoint
    return specs, dict(lacking)


def route_dense(
    stock_kernels: Mapping[DenseSpec, str], lacking: dict[str, str], server: ServerConfig,
    report: CheckReport, *, batches: Sequence[int], max_requests: int,
) -> list[DenseSpec]:  # fmt: skip
    """Add each kind's routes at `batches` to `report`, and return the specs that may be ours.

    `stock_kernels` names the kernel that each spec is raced against, or is `NO_RACE`. Like
    `served_layers` in the server, this raises `Unsupported` if we lack every kind.
    """
    if not stock_kernels:
        raise Unsupported("; ".join(dict.fromkeys(lacking.values())))
    gpu, overrides, specs = server.gpu, server.settings.overrides, [*stock_kernels]
    tuned_tables = forecast_tables(gpu, server.settings)
    report.problems += [f"a tuned table would be refused: {each}" for each in tuned_tables.refused]
    for spec, kernel in stock_kernels.items():
        tuned_tables.keep_routes_against(spec, kernel)
    report.facts["tables"] = tuned_tables.describe(specs, overrides)
    triton_specs = [spec for spec in specs if stock_kernels[spec].endswith("_triton")]
    routes = DenseRoutes(gpu, overrides, tuned_tables, max_requests, triton_specs)
    unraced = replace(routes, tuned_tables=replace(tuned_tables, awaits_race=False))
    by_spec = {spec: unraced if stock_kernels[spec] == NO_RACE else routes for spec in specs}

    slower = {spec: reason for spec in specs if (reason := by_spec[spec].why_stock(spec))}
    ours = [spec for spec in specs if spec not in slower]
    for spec in ours:
        report.layers += layer_reports(spec.kind, {n: by_spec[spec].at(spec, n) for n in batches})
    for kind, reason in ({spec.kind: why for spec, why in slower.items()} | lacking).items():
        report.layers += layer_reports(kind, dict.fromkeys(batches, Route(False, reason)))
        report.warnings.append(f"the {kind} layers stay stock: {reason}")
    if not ours:
        report.problems.append(f"every layer is routed to stock: {slower[specs[0]]}")
    shared = routes.overrides_for(ours)
    report.scratch_bytes = max((scratch_bound(spec, shared) for spec in ours), default=0)
    if str(overrides):
        report.warnings.append(overrides_warning(overrides, gpu, ours or specs, cost_of_overrides))
    return ours
