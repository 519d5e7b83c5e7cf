"""Races our sparse attention against a stock kernel, on caches laid out as the server's are."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from sglang_wavefill.bench.racing import MAX_KEY_BYTES, RaceAt, RaceBench
from sglang_wavefill.bench.runner import BASELINE_TOLERANCE, require_ours_right, require_right
from sglang_wavefill.bench.timing import LAYERS, Call
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.config import LaunchConfig
from sglang_wavefill.ops.sparse.cost import estimate_cost, expected_us
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.plan import candidate_launches
from sglang_wavefill.ops.sparse.reference import ListShape, Problem, random_problem
from sglang_wavefill.ops.sparse.spec import LATENT_DIM, ROPE_DIM, TOKEN_BYTES, TYPICAL, Contexts
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.race.sparse import SparseRace
from sglang_wavefill.tables.entries.base import Times, mean_us, stock_wins
from sglang_wavefill.tables.entries.sparse import SparseEntry

from .baselines import baseline_for
from .measure import Case, Workload, build_decoder

# So many launches are timed in the heat and in the final, by whether the race is thorough.
FIELD_SIZES = {False: (64, 3), True: (128, 6)}
SAMPLE_KEYS = 2_048
EXPONENT_BITS = 0x7F80_0000

_shared_decoder = cache(build_decoder)  # A model's kinds of layer share their binaries.


def prepare(race: SparseRace, bench: RaceBench) -> RaceAt:
    decoder = _shared_decoder(bench, race.spec.heads, race.spec.layout, bench.as_sm120)
    return partial(_race_at, race, bench, decoder, sample_of(race, bench.device))


def _race_at(
    race: SparseRace, bench: RaceBench, decoder: SparseDecoder, sample: Problem, rows: int
) -> SparseEntry:
    """Choose finalists on the typical contexts, then time them beside stock on all of the mix."""
    spec, mix = race.spec, race.spec.context_mix()
    workload = workload_at(race, sample, rows, TYPICAL)
    finalists = _finalists(bench, decoder, workload)
    schedule_us = schedule_share(bench, decoder, workload, finalists)

    us: dict[object, Times] = {each: {} for each in (*finalists, race.stock)}
    for contexts in mix:
        if contexts != TYPICAL:
            del workload  # Only one workload's caches are held at a time.
            workload = workload_at(race, sample, rows, contexts)
        stock = baseline_for(race.stock, spec, race.engine)(workload.problem)
        require_right(race.stock, workload.error_of(stock), BASELINE_TOLERANCE, workload.case)
        times = bench.in_turns(
            _checked_calls(decoder, workload, finalists) | {race.stock: workload.calls(stock)}
        )
        for contender, time in times.items():
            us[contender][contexts.name] = time

    extra_us = {launch: schedule_us if launch.split.parts else 0.0 for launch in finalists}
    weights = {contexts.name: weight for contexts, weight in mix.items()}
    best = min(finalists, key=lambda launch: mean_us(weights, us[launch], extra_us[launch]))
    return SparseEntry(
        **vars(spec), batch=rows, variant=best.config.name, cut=best.split,
        use_stock=stock_wins(weights, us[best], us[race.stock], extra_us[best]),
        stock=race.stock, us=us[best], stock_us=us[race.stock],
    )  # fmt: skip


def _finalists(bench: RaceBench, decoder: SparseDecoder, typical: Workload) -> list[LaunchConfig]:
    """Time the cost model's shortlist, and return the launches that promise most over the mix.

    The model may misjudge another card, so the list has each config's best of each split family.
    """
    (heat, final), spec = FIELD_SIZES[bench.thorough], typical.case.spec
    launches = candidate_launches(bench.gpu, spec, typical.case.rows, decoder.configs)
    expected = {launch: expected_us(bench.gpu, launch) for launch in launches}
    ranked = sorted(expected, key=expected.__getitem__)
    best_of_family: dict[object, LaunchConfig] = {}
    for launch in ranked:
        best_of_family.setdefault((launch.config, launch.split.family), launch)
    shortlist = [*dict.fromkeys([*ranked[: heat // 2], *best_of_family.values(), *ranked])][:heat]
    calls = {launch: typical.calls(typical.ours(decoder, launch)) for launch in shortlist}
    us = bench.in_turns(calls, heat=True)

    def corrected_us(launch: LaunchConfig) -> float:
        predicted_us = estimate_cost(bench.gpu, launch, spec.lengths_at(TYPICAL)).total_us
        return expected[launch] * us[launch] / predicted_us

    return sorted(shortlist, key=corrected_us)[:final]


def _checked_calls(
    decoder: SparseDecoder, workload: Workload, launches: Sequence[LaunchConfig]
) -> dict[object, list[Call]]:
    calls: dict[object, list[Call]] = {}
    for launch in launches:
        attend = workload.ours(decoder, launch)
        require_ours_right(workload.error_of(attend), workload.case, launch)
        calls[launch] = workload.calls(attend)
    return calls


def schedule_share(
    bench: RaceBench, decoder: SparseDecoder, workload: Workload, launches: Sequence[LaunchConfig]
) -> float:
    """Return a layer's share of the microseconds of a step's schedule, if any launch needs one."""
    if not (balanced := next((launch for launch in launches if launch.split.parts), None)):
        return 0.0
    schedule = partial(decoder.prepare, decoder.plan_with(balanced), workload.problem.caches)
    us = bench.in_turns({balanced: [schedule] * LAYERS})[balanced]
    return us / balanced.spec.layers_per_schedule


def sample_of(race: SparseRace, device: torch.device) -> Problem:
    """Return one request with a few full pages of random keys, which every case then repeats.

    Drawing all of a case's keys would take many times their memory.
    """
    case = Case(race.spec, 1, TYPICAL, window_page=race.window_page)
    page_sizes = [shape.page_size for shape in case.lists()]
    # These fill all but slot 0, whose page is dropped.
    counts = {size: (ceil_div(SAMPLE_KEYS, size) + 1) * size - 1 for size in page_sizes}
    lists = [ListShape(size, counts[size], [counts[size]]) for size in page_sizes]
    problem = random_problem(race.spec.heads, lists, device, layout=race.spec.layout)
    caches = tuple(replace(each, pages=each.pages[1:]) for each in problem.caches)
    if race.spec.layout == "dsa":  # Scales that are powers of two suit every stock kernel.
        rows = caches[0].pages.view(-1, TOKEN_BYTES["dsa"])
        rows[:, LATENT_DIM : -2 * ROPE_DIM].view(torch.int32).bitwise_and_(EXPONENT_BITS)
    return replace(problem, caches=caches)


def workload_at(race: SparseRace, sample: Problem, rows: int, contexts: Contexts) -> Workload:
    tokens = 1 if rows % race.tokens else race.tokens
    case = Case(race.spec, rows // tokens, contexts, tokens, race.window_page)
    return Workload(case, scaled_up(sample, case))


def scaled_up(sample: Problem, case: Case) -> Problem:
    """Return a case's inputs, with its keys scattered over copies of the sample's pages."""
    generator = torch.Generator(sample.q.device).manual_seed(0)
    q = sample.q.new_empty(case.batch, *sample.q.shape[1:]).normal_(generator=generator)
    # A window starts anywhere in a page, so on average it touches one more than it would fill.
    spare_pages = (case.batch if case.spec.window else 0, 0)
    caches = map(partial(_scattered, generator), sample.caches, case.lists(), spare_pages)
    return Problem(q, tuple(caches), sample.sinks)


def _scattered(
    generator: torch.Generator, sample: SparseCache, shape: ListShape, spare_pages: int
) -> SparseCache:
    """Return a cache with these lists. Past `MAX_KEY_BYTES`, far more than L2, keys are reused."""
    keys, device = sum(shape.lengths), generator.device
    count = max(ceil_div(keys, shape.page_size) + spare_pages, 1)
    count = min(count, MAX_KEY_BYTES // sample.pages.shape[1])
    pages: Tensor = sample.pages.repeat(ceil_div(count, len(sample.pages)), 1)[:count]
    pool = count * shape.page_size
    slots = torch.randperm(max(keys, pool), generator=generator, device=device)[:keys] % pool

    lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
    indices = lengths.new_full((len(lengths), shape.width), -1)
    indices[torch.arange(shape.width, device=device) < lengths[:, None]] = slots.int()
    return replace(sample, pages=pages, indices=indices, lengths=lengths)
