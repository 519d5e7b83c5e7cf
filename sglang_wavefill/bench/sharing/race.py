"""Fits the costs by which a step decides to share, to our own times with and without sharing.

In first reads of a key, an unshared step costs its distinct keys and `reread_cost` for each
repeat. A shared one costs `fixed_cost`, and `tall_cost` for each key of its work items.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sglang_wavefill.bench import racing
from sglang_wavefill.bench.dense.contender import ours
from sglang_wavefill.bench.dense.mixes import parse_mix
from sglang_wavefill.bench.dense.step import random_step
from sglang_wavefill.bench.racing import RaceAt, RaceBench
from sglang_wavefill.bench.runner import require_ours_right
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.sharing.plan import MIN_STRETCH, SharingCosts
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.race.sharing import SharingRace
from sglang_wavefill.tables.entries.dense import SharingEntry

LONGEST_STRETCH = 65_536
# Sharing is priced this much above its measured times, so that noise cannot make a step lose.
MARGIN = 1.05
# It must gain this much on a long prefix, to pay for its idle launches in other steps.
WORTHWHILE = 1.1
NEVER = 1e30


class Point(NamedTuple):
    """One mix's counts of keys, as the scheduler takes them, and its times."""

    distinct: int
    repeated: int
    item_keys: int
    shared_us: float
    unshared_us: float


def prepare(race: SharingRace, bench: RaceBench) -> RaceAt:
    decoder = DenseDecoder(race.spec.layer, bench.device, gpu=bench.gpu, selftest=False)
    return partial(_race_at, race, bench, decoder)


def _race_at(
    race: SharingRace, bench: RaceBench, decoder: DenseDecoder, batch: int
) -> SharingEntry:
    """Time a long prefix, long requests after a short one, and a step in which both are short."""
    spec, page_size, plan = race.spec.layer, race.serving.page_size, decoder.plan(batch)
    if not (sharing := plan.sharing):
        raise Unsupported(f"{batch} requests of {spec} cannot share")
    # The unshared step keeps its idle launches, as one in which the scheduler declines to share.
    plans = {
        name: replace(plan, sharing=replace(sharing, tall_cost=0.0, fixed_cost=cost))
        for name, cost in (("shared", 0.0), ("unshared", NEVER))
    }
    short = ceil_div(2 * MIN_STRETCH, page_size) * page_size
    room = racing.MAX_KEY_BYTES // (batch * spec.kv_heads * spec.key_bytes)
    long = max(min(room, LONGEST_STRETCH) // short, 2) * short
    items, points = ceil_div(batch, sharing.members), {}
    for own, prefix in ((short, long), (long, short), (short, short)):
        name = f"{batch}x{own}@{prefix}"
        step = random_step(spec, race.serving, race.engine, parse_mix(name), bench.device)
        contenders = {how: ours(decoder, step, each) for how, each in plans.items()}
        for how, attend in contenders.items() if own == prefix else ():
            require_ours_right(step.error_of(attend), name, how)
        us = bench.in_turns({how: step.calls(attend) for how, attend in contenders.items()})
        item_keys = items * (prefix + sharing.change_keys) + batch * own
        points[name] = Point(
            prefix + batch * own, (batch - 1) * prefix, item_keys, us["shared"], us["unshared"]
        )
    costs, best = fit_costs([*points.values()]), next(iter(points.values()))
    pays = best.unshared_us > WORTHWHILE * best.shared_us and _shares(costs, best)
    return SharingEntry(
        layer=spec, batch=batch, use_stock=not pays, stock=race.stock, **costs._asdict(),
        us={name: point.shared_us for name, point in points.items()},
        stock_us={name: point.unshared_us for name, point in points.items()},
    )  # fmt: skip


def fit_costs(points: Sequence[Point]) -> SharingCosts:
    """Return costs by which sharing gains less than was measured, at every point.

    Each slope is taken from the last and smallest point, over a difference far larger than noise.
    """
    long_prefix, long_requests, small = points
    key_us = (long_requests.unshared_us - small.unshared_us) / (
        long_requests.distinct - small.distinct
    )
    if key_us <= 0:
        raise Unsupported("a step took no longer with many more keys")
    further = (long_prefix.unshared_us - small.unshared_us) / key_us
    further -= long_prefix.distinct - small.distinct
    reread = min(max(further / (long_prefix.repeated - small.repeated), 0.0), 1.0)
    slopes = [
        (point.shared_us - small.shared_us) / key_us / (point.item_keys - small.item_keys)
        for point in (long_prefix, long_requests)
    ]
    tall = max(*slopes, 1.0)  # No kernel beats the memory.
    fixed = max(
        (point.shared_us - point.unshared_us) / key_us
        + (point.distinct + reread * point.repeated - tall * point.item_keys)
        for point in points
    )
    costs = MARGIN * tall, reread, MARGIN * max(fixed, 0.0)
    return SharingCosts(*(round(cost, 3) for cost in costs))


def _shares(costs: SharingCosts, point: Point) -> bool:
    shared = costs.fixed_cost + costs.tall_cost * point.item_keys
    return shared < point.distinct + costs.reread_cost * point.repeated
