"""Plans the fused block for a number of rows: each piece's launch and route, and side streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.planner.plan import Route, is_measured
from sglang_wavefill.planner.waves import Waves, waves

from .config import ROW_TILES, KernelConfig, default_config
from .spec import PieceSpec, ProjectionSpec

SETTING = "SGLANG_WAVEFILL_FUSED_BLOCK"
SIDE_STREAMS = "side_streams"
UNTIMED = "it has not been timed on this GPU"
MAX_ROWS = 256
ENGINE_STREAM_ROWS = 64  # On sm90, SGLang uses its side streams up to here by itself.

MEASURED_WINS: dict[PieceSpec | str, range] = {}
"""The row counts at which each piece, and `SIDE_STREAMS`, beat stock on an H100 or H200.

Only these run by default. No piece has been timed, so there are none.
"""


@dataclass(frozen=True)
class PiecePlan:
    """One piece's launch and route at one number of rows."""

    gpu: Gpu
    spec: PieceSpec
    batch: int
    """The number of rows, which in a verify step counts each draft token."""
    config: KernelConfig
    route: Route

    @property
    def label(self) -> str:
        return self.spec.kind

    @property
    def nsplit(self) -> int:
        """The number of CTAs that share one sum. A projection's are never split."""
        return 1 if isinstance(self.spec, ProjectionSpec) else self.grid[0]

    @property
    def grid(self) -> tuple[int, int]:
        return self.config.grid(self.spec, self.batch)

    @property
    def target_ctas(self) -> int:
        return self.config.ctas(self.spec, self.batch)

    @property
    def waves(self) -> Waves:
        return waves(self.target_ctas, self.gpu.sms)

    def summary(self) -> str:
        if not self.route.ours:
            return f"{self.label} stock ({self.route.reason})"
        return f"{self.label} {self.target_ctas} CTAs of {self.config}"

    def explain(self) -> str:
        return (
            f"{self.batch} rows take {self.target_ctas} CTAs of {self.config}, which fill "
            f"{self.waves.utilization:.0%} of {self.waves.count} wave(s) of {self.gpu.sms} SMs. "
            f"Runs on {'our kernel' if self.route.ours else 'stock'}: {self.route.reason}."
        )

    def as_json(self) -> dict[str, object]:
        return {
            "layer": self.label,
            "batch": self.batch,
            "tile_columns": self.config.columns,
            "tile_rows": self.config.rows,
            "nsplit": self.nsplit,
            "target_ctas": self.target_ctas,
            "ctas": self.target_ctas,
            "sms": self.gpu.sms,
            "waves": self.waves.count,
            "utilization": self.waves.utilization,
            "route": self.route.name,
            "reason": self.route.reason,
            "explanation": self.explain(),
        }

    def as_row(self) -> dict[str, object]:
        return {
            "piece": self.label,
            "rows": self.batch,
            "tile": self.config,
            "CTAs": self.target_ctas,
            "waves": self.waves.count,
            "full": f"{self.waves.utilization:.0%}",
            "runs on": self.route.name,
        }


@dataclass(frozen=True)
class BlockPlan:
    """The whole block at one number of rows."""

    pieces: Sequence[PiecePlan]
    side_streams: Route
    """It is ours where we run the engine's side streams past the engine's own limit."""

    @property
    def ours(self) -> dict[str, PiecePlan]:
        return {plan.label: plan for plan in self.pieces if plan.route.ours}

    @property
    def launches(self) -> dict[str, str]:
        """All that differs from stock, by name, with the tile on which its bits depend."""
        tiles = {kind: str(plan.config) for kind, plan in self.ours.items()}
        return tiles | ({SIDE_STREAMS: "on"} if self.side_streams.ours else {})


def plan_block(
    gpu: Gpu, specs: Sequence[PieceSpec], rows: int, setting: bool | None = None,
    refused: Mapping[str, str] | None = None,
) -> BlockPlan:  # fmt: skip
    """Plan each piece for a step of `rows` rows.

    `setting` is the value of SGLANG_WAVEFILL_FUSED_BLOCK, with `None` for `auto`. `refused` has the
    reason for each piece that must stay stock whatever its speed.
    """
    if rows < 1:
        raise ValueError(f"rows must be at least 1, not {rows}")

    def route(piece: PieceSpec | str, kind: str) -> Route:
        if refused and kind in refused:
            return Route(False, refused[kind])
        return _choose_route(gpu, piece, rows, setting)

    pieces = [
        PiecePlan(gpu, spec, rows, default_config(spec, rows, gpu.sms), route(spec, spec.kind))
        for spec in specs
    ]
    return BlockPlan(_keep_the_norm_whole(pieces), route(SIDE_STREAMS, SIDE_STREAMS))


def block_obstacle(gpu: Gpu, setting: bool | None) -> str | None:
    """Return why no piece runs, whatever the model is, or `None` if some may."""
    if setting is None:
        return None if is_measured(gpu) and MEASURED_WINS else UNTIMED
    return None if setting else f"{SETTING}=off"


def _choose_route(gpu: Gpu, piece: PieceSpec | str, rows: int, setting: bool | None) -> Route:
    if obstacle := block_obstacle(gpu, setting):
        return Route(False, obstacle)
    if piece == SIDE_STREAMS and (gpu.architecture != SM90 or rows <= ENGINE_STREAM_ROWS):
        return Route(False, "the engine's own limit applies")
    # Past one tile of rows, a projection reads its weights again for each.
    limit = ROW_TILES[-1] if isinstance(piece, ProjectionSpec) else MAX_ROWS
    if rows > limit:
        return Route(False, f"it is for at most {limit} rows")
    if setting:
        return Route(True, f"{SETTING}=on")
    if piece not in MEASURED_WINS:
        return Route(False, UNTIMED)
    if rows in MEASURED_WINS[piece]:
        return Route(True, "faster than stock when timed")
    return Route(False, "no faster than stock when timed")


def _keep_the_norm_whole(pieces: list[PiecePlan]) -> list[PiecePlan]:
    """Send all the projections that fold q's norm to stock if one is, since that needs it made."""
    sharing = [
        p for p in pieces if isinstance(p.spec, ProjectionSpec) and p.spec.prologue == "norm"
    ]
    if not (on_stock := next((p.label for p in sharing if not p.route.ours), None)):
        return pieces
    route = Route(False, f"it shares q's norm with {on_stock}")
    return [replace(p, route=route) if p in sharing and p.route.ours else p for p in pieces]
