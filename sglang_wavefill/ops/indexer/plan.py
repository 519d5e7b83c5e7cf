"""Plans the indexer's launch: its tiling, its one full wave of CTAs and its route."""

from dataclasses import dataclass

from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import FORCED, Route, TunedLookup, is_measured, tuned_route
from sglang_wavefill.planner.waves import Waves, ceil_div, waves

from .config import KernelConfig, default_tiling
from .spec import IndexerSpec


@dataclass(frozen=True)
class IndexerPlan:
    gpu: Gpu
    indexer: IndexerSpec
    batch: int
    tiling: KernelConfig
    route: Route
    table: str | None = None
    """The tuned table that the tiling came from."""

    @property
    def parts(self) -> int:
        return max(self.gpu.sms * self.tiling.ctas_per_sm // self._token_groups, 1)

    @property
    def ctas(self) -> int:
        return self.parts * self._token_groups

    @property
    def target_ctas(self) -> int:
        return self.ctas

    @property
    def nsplit(self) -> int:
        """Parts for each request, rounded up. A long one takes them from the short ones."""
        return ceil_div(self.parts, self.batch)

    @property
    def waves(self) -> Waves:
        return waves(self.ctas, self.gpu.sms, self.tiling.ctas_per_sm)

    @property
    def _token_groups(self) -> int:
        return ceil_div(self.indexer.tokens, self.indexer.tokens_at_once)

    def summary(self) -> str:
        if not self.route.ours:
            return f"indexer stock ({self.route.reason})"
        return (
            f"indexer NSPLIT={self.nsplit} TARGET_CTAS={self.ctas} waves={self.waves.count} "
            f"({self.waves.utilization:.0%} full) "
            f"[{self.tiling}, {'tuned' if self.table else 'not tuned'}]"
        )

    def explain(self) -> str:
        tiling = self.tiling
        return (
            f"The keys of {self.batch} requests are cut into {self.parts} equal parts at replay, "
            f"in blocks of {tiling.key_block}. That is {self.ctas} CTAs of {tiling.warps} warps, "
            f"one wave of {self.gpu.sms} SMs x {tiling.ctas_per_sm}. "
            f"Chosen by {self.table or 'the default rule'}. "
            f"Runs on {'our kernel' if self.route.ours else 'stock'}: {self.route.reason}."
        )


def choose_indexer_route(
    gpu: Gpu,
    indexer: IndexerSpec,
    batch: int,
    force_ours: bool = False,
    tuned_tables: TunedLookup | None = None,
) -> Route:
    if force_ours:
        return FORCED
    if route := tuned_route(tuned_tables.find(indexer, batch) if tuned_tables else None, batch):
        return route
    if is_measured(gpu):
        return Route(True, "on average faster than DeepGEMM on an H100")
    return Route(True, "unmeasured GPU, and on average faster than stock on an H100")


def plan_indexer(
    gpu: Gpu,
    indexer: IndexerSpec,
    batch: int,
    overrides: Overrides = NO_OVERRIDES,
    tuned_tables: TunedLookup | None = None,
) -> IndexerPlan:
    """Never reads lengths. Under a pin, or at another batch, a tuned entry gives only the route."""
    if batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    route = choose_indexer_route(gpu, indexer, batch, overrides.force_ours, tuned_tables)
    tuned = tuned_tables.find(indexer, batch) if tuned_tables else None
    if (
        tuned
        and tuned.entry.batch == batch
        and not (overrides.key_block or overrides.indexer_warps)
    ):
        return IndexerPlan(gpu, indexer, batch, tuned.entry.tiling, route, tuned.file)
    return IndexerPlan(
        gpu, indexer, batch, default_tiling(indexer, gpu.architecture, overrides), route
    )
