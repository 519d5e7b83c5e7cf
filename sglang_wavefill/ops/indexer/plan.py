"""Plans the indexer's launch: its config, its one full wave of CTAs and its route."""

from dataclasses import dataclass

from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import Route, TunedLookup, decide_route
from sglang_wavefill.planner.waves import Waves, ceil_div, waves

from .config import KernelConfig, default_config
from .spec import IndexerSpec

ON_AN_H100 = Route(True, "on average faster than DeepGEMM on an H100")


@dataclass(frozen=True)
class IndexerPlan:
    """The indexer's launch and route at one batch size."""

    gpu: Gpu
    spec: IndexerSpec
    batch: int
    config: KernelConfig
    route: Route
    tuned_table: str | None = None
    """The file that the config came from, or `None` if the default rule chose it."""
    forced_partitions: int | None = None
    """Replaces the one full wave. The start-up check uses a few, so each has several blocks."""

    @property
    def label(self) -> str:
        return self.spec.kind

    @property
    def partitions(self) -> int:
        """The number of equal runs that the batch's keys are divided into."""
        full_wave = self.gpu.sms * self.config.ctas_per_sm // self._token_groups
        return self.forced_partitions or max(full_wave, 1)

    @property
    def ctas(self) -> int:
        return self.partitions * self._token_groups

    @property
    def target_ctas(self) -> int:
        return self.ctas

    @property
    def nsplit(self) -> int:
        """The partitions per request, rounded up. A long request takes them from short ones."""
        return ceil_div(self.partitions, self.batch)

    @property
    def waves(self) -> Waves:
        return waves(self.ctas, self.gpu.sms, self.config.ctas_per_sm)

    @property
    def _token_groups(self) -> int:
        return ceil_div(self.spec.tokens, self.spec.tokens_at_once)

    def summary(self) -> str:
        if not self.route.ours:
            return f"indexer stock ({self.route.reason})"
        return (
            f"indexer NSPLIT={self.nsplit} TARGET_CTAS={self.ctas} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full) "
            f"[{self.config}, {'tuned' if self.tuned_table else 'not tuned'}]"
        )

    def explain(self) -> str:
        config = self.config
        return (
            f"The keys of {self.batch} requests are cut into {self.partitions} equal parts "
            f"at replay, in blocks of {config.key_block}. "
            f"That is {self.ctas} CTAs of {config.warps} warps, "
            f"one wave of {self.gpu.sms} SMs x {config.ctas_per_sm}. "
            f"Chosen by {self.tuned_table or 'the default rule'}. "
            f"Runs on {'our kernel' if self.route.ours else 'stock'}: {self.route.reason}."
        )

    def as_json(self) -> dict[str, object]:
        return {
            "layer": self.spec.kind,
            "batch": self.batch,
            **vars(self.spec),
            **vars(self.config),
            "parts": self.partitions,
            "nsplit": self.nsplit,
            "target_ctas": self.target_ctas,
            "ctas": self.ctas,
            "sms": self.gpu.sms,
            "waves": self.waves.count,
            "utilization": self.waves.utilization,
            "table": self.tuned_table,
            "route": self.route.name,
            "reason": self.route.reason,
            "awaits_race": self.route.awaits_race,
            "explanation": self.explain(),
        }

    def as_row(self) -> dict[str, object]:
        return {
            "layer": self.spec.kind,
            "batch": self.batch,
            "key block": self.config.key_block,
            "warps": self.config.warps,
            "NSPLIT": self.nsplit,
            "CTAs": self.ctas,
            "per SM": self.config.ctas_per_sm,
            "waves": self.waves.count,
            "full": f"{self.waves.utilization:.0%}",
            "tuned": "yes" if self.tuned_table else "no",
            "runs on": self.route.name + "?" * self.route.awaits_race,
        }


def choose_indexer_route(
    gpu: Gpu,
    spec: IndexerSpec,
    batch: int,
    force_ours: bool = False,
    tuned_tables: TunedLookup | None = None,
) -> Route:
    """Decide between ours and stock: by the override, a race, or what we measured ourselves."""
    return decide_route(gpu, spec, batch, ON_AN_H100, force_ours, tuned_tables)


def plan_indexer(
    gpu: Gpu,
    spec: IndexerSpec,
    batch: int,
    overrides: Overrides = NO_OVERRIDES,
    tuned_tables: TunedLookup | None = None,
) -> IndexerPlan:
    """Choose the config and the route for a spec and batch size, without reading lengths.

    Under an override, or at another batch than its own, a tuned entry gives only the route.
    """
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    route = choose_indexer_route(gpu, spec, batch, overrides.force_ours, tuned_tables)
    choice = tuned_tables.find(spec, batch) if tuned_tables else None
    if choice and choice.entry.batch == batch and not overrides.of_indexer:
        return IndexerPlan(gpu, spec, batch, choice.entry.tiling, route, choice.file)
    return IndexerPlan(gpu, spec, batch, default_config(spec, gpu.architecture, overrides), route)
