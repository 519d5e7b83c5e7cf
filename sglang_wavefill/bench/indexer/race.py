"""Races our indexer against a stock kernel, with the server's widths of page table and logits."""

from dataclasses import replace
from functools import partial

from sglang_wavefill.bench.racing import MAX_KEY_BYTES, RaceAt, RaceBench
from sglang_wavefill.bench.runner import BASELINE_TOLERANCE, require_ours_right, require_right
from sglang_wavefill.bench.timing import Call
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer.config import KernelConfig, candidate_configs
from sglang_wavefill.ops.indexer.scorer import IndexerScorer, KernelKey
from sglang_wavefill.ops.indexer.spec import KEY_BYTES, IndexerSpec
from sglang_wavefill.ops.sparse.spec import CONTEXT_MIX, Contexts
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.tables.entries.base import Times, mean_us, stock_wins
from sglang_wavefill.tables.entries.indexer import IndexerEntry, IndexerTrial

from .baselines import BASELINES
from .measure import Case, Workload

QUICK_CONFIGS = 2  # Each costs two compiles, and the smallest usually win.
KEY_BUDGET = MAX_KEY_BYTES // 2  # Drawing the keys takes four times their memory.
LOGIT_BYTES = 4


def prepare(race: IndexerRace, bench: RaceBench) -> RaceAt:
    scorer = IndexerScorer(race.spec, bench.device, gpu=bench.gpu, selftest=False)
    default, *others = candidate_configs(race.spec, bench.gpu.architecture)
    scorer.check([KernelKey(race.spec, default)])
    configs = [default]
    for config in others if bench.thorough else others[: QUICK_CONFIGS - 1]:
        try:
            scorer.check([KernelKey(race.spec, config)])
        except Unsupported as failure:  # The server needs only the default.
            bench.skip(str(config), failure)
        else:
            configs.append(config)
    return partial(_race_at, race, bench, scorer, configs)


def _race_at(
    race: IndexerRace, bench: RaceBench, scorer: IndexerScorer, configs: list[KernelConfig],
    batch: int,
) -> IndexerEntry:  # fmt: skip
    # The logits are as wide as the limit, and must fit beside a KV cache too.
    widest = MAX_KEY_BYTES // (batch * race.spec.tokens * LOGIT_BYTES) * race.spec.ratio
    limit = min(race.context_limit, widest)

    def time_all(contexts: Contexts) -> dict[object, float]:
        workload = Workload(Case(race.spec, batch, contexts, limit), bench.device)
        stock = BASELINES[race.engine][race.stock](workload.step)
        require_right(race.stock, workload.error_of(stock), BASELINE_TOLERANCE, workload.case)
        calls: dict[object, list[Call]] = {race.stock: workload.calls(stock)}
        for config in configs:
            ours = workload.ours(scorer, replace(scorer.plan(batch), config=config))
            require_ours_right(workload.error_of(ours), workload.case, config)
            calls[config] = workload.calls(ours)
        return bench.in_turns(calls)

    mix = _context_mix(race.spec, batch, limit)
    times = {contexts.name: time_all(contexts) for contexts in mix}

    def times_of(contender: object) -> Times:
        return {name: us[contender] for name, us in times.items()}

    trials = tuple(IndexerTrial(tiling=config, us=times_of(config)) for config in configs)
    weights = {contexts.name: weight for contexts, weight in mix.items()}
    best, stock_us = min(trials, key=lambda trial: mean_us(weights, trial.us)), times_of(race.stock)
    return IndexerEntry(
        layer=race.spec, batch=batch, context_limit=race.context_limit, tiling=best.tiling,
        use_stock=stock_wins(weights, best.us, stock_us), stock=race.stock,
        us=best.us, stock_us=stock_us, trials=trials,
    )  # fmt: skip


def _context_mix(spec: IndexerSpec, batch: int, limit: int) -> dict[Contexts, float]:
    """Return the planner's mix, shortened to fit. Contexts that become equal are merged."""
    fit = min(KEY_BUDGET // (batch * KEY_BYTES) * spec.ratio, limit)
    firsts: dict[tuple[int, int], Contexts] = {}
    mix: dict[Contexts, float] = {}
    for (usual, longest, name), weight in CONTEXT_MIX.items():
        lengths = min(usual, fit), min(longest, fit if usual == longest else limit)
        first = firsts.setdefault(lengths, Contexts(*lengths, name))
        mix[first] = mix.get(first, 0.0) + weight
    return mix
