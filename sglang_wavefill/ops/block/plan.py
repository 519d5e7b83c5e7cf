"""Plans the fused block for a number of rows: each piece's launch and route, and the switches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.planner.plan import Route, TunedLookup, decide_route, is_measured
from sglang_wavefill.planner.waves import Waves, waves

from .config import ROW_TILES, KernelConfig, candidate_configs, default_config
from .spec import PieceSpec, ProjectionSpec
from .wins import measured_wins

SETTING = "SGLANG_WAVEFILL_FUSED_BLOCK"
SWITCHES = SIDE_STREAMS, UNCOPIED_WO_A = "side_streams", "uncopied_wo_a"
FASTER = Route(True, "faster than stock when timed")
NO_FASTER = Route(False, "no faster than stock when timed")
UNTIMED = Route(False, "it has not been timed at this shape")
MAX_ROWS = 256
ENGINE_STREAM_ROWS = 64  # On sm90, SGLang uses its side streams up to here by itself.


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
            "awaits_race": self.route.awaits_race,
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
            "runs on": self.route.name + "?" * self.route.awaits_race,
        }


@dataclass(frozen=True)
class BlockPlan:
    """The whole block at one number of rows."""

    pieces: Sequence[PiecePlan]
    switches: Sequence[str]
    """The changes to how the engine runs its own kernels: `SIDE_STREAMS` and `UNCOPIED_WO_A`."""

    @property
    def ours(self) -> dict[str, PiecePlan]:
        return {plan.label: plan for plan in self.pieces if plan.route.ours}

    @property
    def launches(self) -> dict[str, str]:
        """All that differs from stock, by name, with the tile on which its bits depend."""
        tiles = {kind: str(plan.config) for kind, plan in self.ours.items()}
        return tiles | dict.fromkeys(self.switches, "on")


def plan_block(
    gpu: Gpu, specs: Sequence[PieceSpec], rows: int, setting: bool | None = None,
    refused: Mapping[str, str] | None = None, switches: Sequence[str] = SWITCHES,
    tuned_tables: TunedLookup | None = None,
) -> BlockPlan:  # fmt: skip
    """Plan each piece for a step of `rows` rows.

    `setting` is the value of SGLANG_WAVEFILL_FUSED_BLOCK, with `None` for `auto`. `refused` has the
    reason for each piece that must stay stock whatever its speed. `switches` are those that
    the engine has.
    """
    if rows < 1:
        raise ValueError(f"rows must be at least 1, not {rows}")
    wins = measured_wins(specs)

    def on_an_h100(kind: str) -> Route:
        if kind not in wins:
            return UNTIMED
        return FASTER if rows in wins[kind] else NO_FASTER

    def settled(kind: str, most_rows: int) -> Route | None:
        """Return a part's route, unless it is for a race to decide."""
        if reason := (refused or {}).get(kind):
            return Route(False, reason)
        if setting is False:
            return Route(False, f"{SETTING}=off")
        if rows > most_rows:
            return Route(False, f"it is for at most {most_rows} rows")
        if setting:
            return Route(True, f"{SETTING}=on")
        return on_an_h100(kind) if kind in wins and is_measured(gpu) else None

    def plan_piece(spec: PieceSpec) -> PiecePlan:
        # Past one tile of rows, a projection would read its weights again for each.
        most_rows = ROW_TILES[-1] if isinstance(spec, ProjectionSpec) else MAX_ROWS
        config = default_config(spec, rows, gpu.sms)
        if not (route := settled(spec.kind, most_rows)):
            route = decide_route(gpu, spec, rows, on_an_h100(spec.kind), False, tuned_tables)
            raced = tuned_tables.find(spec, rows) if tuned_tables else None
            if raced and raced.entry.tile in candidate_configs(spec, rows):
                config = raced.entry.tile
        return PiecePlan(gpu, spec, rows, config, route)

    def is_on(switch: str) -> bool:
        """A switch is not raced, since its gain shows only in a whole step."""
        return applies[switch] and (settled(switch, MAX_ROWS) or UNTIMED).ours

    pieces = [*map(plan_piece, specs)]
    applies = {
        SIDE_STREAMS: gpu.architecture == SM90 and rows > ENGINE_STREAM_ROWS,
        UNCOPIED_WO_A: any(map(_copies_its_groups, pieces)),
    }
    return BlockPlan(pieces, [*filter(is_on, switches)])


def shipped_wins(gpu: Gpu, specs: Sequence[PieceSpec]) -> Mapping[str, range]:
    """Return the wins of the parts that need no race, having been timed on such a GPU."""
    return measured_wins(specs) if is_measured(gpu) else {}


def _copies_its_groups(plan: PiecePlan) -> bool:
    """Return whether stock's product leaves its result by group, and then copies it into rows."""
    grouped = isinstance(plan.spec, ProjectionSpec) and plan.spec.groups > 1
    return grouped and plan.batch > 1 and not plan.route.ours
