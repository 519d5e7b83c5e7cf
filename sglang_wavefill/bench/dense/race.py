"""Races a dense layer's best few partitionings against the engine's own call."""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch

from sglang_wavefill.bench import racing
from sglang_wavefill.bench.racing import RaceAt, RaceBench
from sglang_wavefill.bench.runner import BASELINE_TOLERANCE, require_ours_right, require_right
from sglang_wavefill.bench.timing import LAYERS, Call
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.plan import DensePlan, max_partitions
from sglang_wavefill.ops.dense.sharing.plan import MIN_STRETCH
from sglang_wavefill.planner.overrides import NO_OVERRIDES
from sglang_wavefill.planner.plan import TYPICAL_CONTEXT
from sglang_wavefill.race.dense import DenseRace
from sglang_wavefill.tables.entries.base import Times, mean_us, stock_wins
from sglang_wavefill.tables.entries.dense import DenseEntry

from . import baselines, baselines_vllm
from .contender import ours, preparation
from .mixes import parse_mix
from .step import Baseline, random_step

BASELINES = {"sglang": baselines.BASELINES, "vllm": baselines_vllm.BASELINES}
STOCK, PREPARATION = "stock", "preparation"
SHORT_CONTEXT, LONG_CONTEXT = 1_024, 32_768
# Shared keys are stored once, so a batch may list more of them than would fit apart.
SHARED_LISTING = 4
# The planner's launch stays unless another leads by more than noise could.
LEAD = 1.02
# Past these speed-ups on the typical contexts, no others would change the route.
CLEAR_LOSS, CLEAR_WIN = 0.95, 1.5
LAYERS_IN_A_STEP = 32
# A stock kernel may round q and its weights to FP8. One that is called wrongly is off by about 1.
FP8_TOLERANCE = 0.3


def prepare(race: DenseRace, bench: RaceBench) -> RaceAt:
    if not (baseline := BASELINES[race.engine].get(race.stock)):
        raise Unsupported(f"{race.engine} has no dense kernel named {race.stock}")
    decoder = DenseDecoder(
        race.spec, bench.device, gpu=bench.gpu, selftest=False, share_prefixes=race.shares
    )
    return partial(_race_at, race, bench, decoder, baseline)


def _race_at(
    race: DenseRace, bench: RaceBench, decoder: DenseDecoder, baseline: Baseline, batch: int
) -> DenseEntry:
    """Time every launch on the typical contexts, and those that may still win on the others."""
    torch.cuda.empty_cache()  # Caches come in many sizes, and a capture cannot free any.
    planned = decoder.plan(batch)
    weights, parts = mixes(race, planned), partitionings(planned)
    typical, *others = weights
    time = partial(time_mix, race, bench, decoder, planned)
    # vLLM builds stock's metadata in every step, so ours comes on top.
    first = time(typical, parts, baseline, with_preparation=race.engine == "vllm")
    extra_us = first.get(PREPARATION, 0.0) / LAYERS_IN_A_STEP
    fastest = min(parts, key=first.__getitem__)
    is_close = CLEAR_LOSS < first[STOCK] / first[fastest] < CLEAR_WIN
    if not bench.thorough:
        leads = first[parts[0]] > LEAD * first[fastest]
        parts = [parts[0], fastest] if leads else parts[:1]
    rival, times = baseline if is_close or bench.thorough else None, {typical: first}
    if rival or len(parts) > 1:
        times |= {name: time(name, parts, rival) for name in others}

    def us(contender: int | str) -> Times:
        return {name: each[contender] for name, each in times.items() if contender in each}

    def loses(count: int) -> bool:
        stock_us = us(STOCK)
        return stock_wins({name: weights[name] for name in stock_us}, us(count), stock_us, extra_us)

    def cost(count: int) -> float:
        return mean_us(weights, us(count)) * (1 if count == parts[0] else LEAD)

    best = min(parts, key=lambda count: (loses(count), cost(count)))
    return DenseEntry(
        layer=race.spec, batch=batch, parts=best, use_stock=loses(best), stock=race.stock,
        us=us(best), stock_us=us(STOCK),
    )  # fmt: skip


def time_mix(
    race: DenseRace, bench: RaceBench, decoder: DenseDecoder, planned: DensePlan, name: str,
    parts: list[int], baseline: Baseline | None, with_preparation: bool = False,
) -> dict[int | str, float]:  # fmt: skip
    """Check and time ours on each count of partitions, and stock if there is a `baseline`."""
    step = random_step(race.spec, race.serving, race.engine, parse_mix(name), bench.device)
    checks = step.contexts[-1] <= TYPICAL_CONTEXT  # A longer one takes gigabytes in float64.
    calls: dict[int | str, list[Call]] = {}
    for count in parts:
        attend = ours(decoder, step, replace(planned, partitions=count))
        if checks:
            require_ours_right(step.error_of(attend), name, f"{count} parts")
        calls[count] = step.calls(attend)
    if baseline:
        attend, tolerance = baseline(step), FP8_TOLERANCE if race.spec.fp8 else BASELINE_TOLERANCE
        if checks:
            require_right(race.stock, step.error_of(attend), tolerance, name)
        calls[STOCK] = step.calls(attend)
    if with_preparation:
        calls[PREPARATION] = [preparation(decoder, step, planned)] * LAYERS
    return bench.in_turns(calls)


def mixes(race: DenseRace, plan: DensePlan) -> dict[str, float]:
    """Return the weight of each mix, by its name in `wavefill bench`, with the typical one first.

    Large batches are at the memory floor in both kernels. The shared mix keeps such a tie from
    going to stock, which would lose the gain on shared prefixes.
    """
    spec, batch, limit = race.spec, plan.batch, race.serving.context_limit
    keys = racing.MAX_KEY_BYTES // (spec.kv_heads * spec.key_bytes)
    if spec.window:  # A longer context adds no keys.
        limit = min(limit, max(TYPICAL_CONTEXT, spec.window))

    def fitted(context: int, room: int) -> int:
        context = min(context, limit)
        return max(context if spec.keys_at(context) <= room else room, spec.tokens + 1)

    typical, short, long = (
        fitted(context, keys // batch) for context in (TYPICAL_CONTEXT, SHORT_CONTEXT, LONG_CONTEXT)
    )
    weights: Counter[str] = Counter()
    for context, weight in ((typical, 10), (short, 3), (long, 3)):
        weights[f"{batch}x{context}"] += weight
    rest, longest = fitted(short, keys // 2 // batch), fitted(LONG_CONTEXT, keys // 2)
    weights[f"{longest}+{batch - 1}x{rest}" if batch > 1 else f"1x{long}"] += 2
    context = fitted(TYPICAL_CONTEXT, SHARED_LISTING * keys // batch)
    own = max(context // 16, spec.tokens)
    prefix = (context - own) // race.serving.page_size * race.serving.page_size
    if plan.sharing and prefix >= MIN_STRETCH:
        weights[f"{batch}x{own}@{prefix}"] += 2
    return dict(weights)


def partitionings(plan: DensePlan) -> list[int]:
    """Return the planner's count of partitions, and then the others that are worth a race.

    Those are its quarter, half and double, one for each request, and full waves at each residency.
    Each is also rounded down to divide equal requests evenly. All use the same binary.
    """
    gpu, planned, batch = plan.gpu, plan.partitions, plan.batch
    resident = plan.config.resource_usage(plan.spec).ctas_per_sm(gpu.architecture)
    waves = [ctas * gpu.sms // (plan.ctas // planned) for ctas in range(1, resident + 1)]
    wanted = {planned // 4, planned // 2, 2 * planned, batch, *waves} - {0}
    counts = {min(count, max_partitions(plan.spec, NO_OVERRIDES)) for count in wanted}

    def is_even(count: int) -> bool:
        return count % batch == 0 or batch % count == 0

    counts |= {next(filter(is_even, range(count, 0, -1))) for count in counts}
    return [planned, *sorted(counts - {planned})]
