"""The ranks' statuses as the lines that `wavefill check --url` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sglang_wavefill.status import RaceResult, RaceStatus, RankStatus, Reason, StepCount

REASONS: dict[Reason, str] = {
    "routed": "routed to stock",
    "stock_layers": "attention layers that always stay stock",
    "mixed": "the step also prefilled",
    "no_drafts": "some requests had no drafts to verify",
    "fallback": "the rank has fallen back",
    "other": "the engine attended without calling us",
}


def describe_ranks(ranks: Sequence[RankStatus]) -> Iterator[str]:
    """Yield each rank's state, the first one's plans, then the races and what ran."""
    for rank in ranks:
        yield f"{_name(rank)}: {rank.state}: {rank.detail}"
        for reason, count in rank.stock_layers.items():
            yield f"  {count} attention layer(s) stay stock: {reason}"
        if rank.sharing:
            yield f"  shared prefixes saved {rank.sharing.share_saved:.1%} of its key reads"
        if rank.steps:
            yield f"  ours ran {_share_of_ours(rank.steps)}"
        elif rank.state == "active":
            yield "  it does not count steps" if rank.steps is None else "  it has not decoded yet"
    for first in ranks[:1]:
        for batch, layers in sorted(first.plans.items()):
            yield f"batch {batch}: {'; '.join(layer.summary for layer in layers)}"
        for rows, pieces in sorted(first.fused_block.items()):
            yield f"fused block, {rows} rows: {', '.join(pieces) or 'all stock'}"
    yield from _races(ranks)
    yield from _reasons([count for rank in ranks for count in rank.steps or ()])


def _name(rank: RankStatus) -> str:
    return f"rank {rank.rank} on {rank.host}" if rank.host else f"rank {rank.rank}"


def _share_of_ours(counts: Sequence[StepCount]) -> str:
    steps, tokens = sum(each.steps for each in counts), sum(each.tokens for each in counts)
    ours = [each for each in counts if each.route == "ours"]
    return (
        f"{_percent(sum(each.steps for each in ours), steps)} of {steps:,} decode steps, "
        f"and {_percent(sum(each.tokens for each in ours), tokens)} of their {tokens:,} tokens"
    )


def _reasons(counts: Sequence[StepCount]) -> Iterator[str]:
    """Yield the reasons for the steps that were not all ours, as shares of every rank's steps."""
    steps, tokens = Counter[str](), Counter[str]()
    for each in counts:
        why = ": ".join(filter(None, (REASONS.get(each.reason), each.detail)))
        name = why and f"{'partly stock' if each.route == 'partly' else 'stock'} ({why})"
        steps[name] += each.steps
        tokens[name] += each.tokens
    for name, count in steps.most_common():
        if name:
            shares = _percent(count, steps.total()), _percent(tokens[name], tokens.total())
            yield f"{shares[0]} of steps and {shares[1]} of tokens ran {name}"


def _percent(part: int, whole: int) -> str:
    """Return a share that is rounded to neither 0% nor 100%.

    >>> [_percent(part, 10_000) for part in (0, 1, 5_000, 9_999, 10_000)]
    ['0.0%', '0.1%', '50.0%', '99.9%', '100.0%']
    """
    share = part / whole
    return f"{share if part in (0, whole) else min(max(share, 0.001), 0.999):.1%}"


def _races(ranks: Sequence[RankStatus]) -> Iterator[str]:
    """Yield the first rank's races, and those of other ranks that ended in other routes."""
    shown: list[object] = []
    for rank in ranks:
        if races := [race for race in rank.races if _verdicts(race) not in shown]:
            shown += map(_verdicts, races)
            sources = ", ".join(dict.fromkeys(each for race in races for each in race.sources))
            origin = f", from {sources}" if sources else ""
            yield f"stock's time over ours by batch, for {_name(rank)}{origin}:"
            yield from (f"  {race.layer} against {race.stock}: {_ratios(race)}" for race in races)


def _verdicts(race: RaceStatus) -> object:
    return race.layer, race.stock, {b: each and each.route for b, each in race.results.items()}


def _ratios(race: RaceStatus) -> str:
    if not any(race.results.values()):
        return "no result"
    return ", ".join(f"{batch}: {_ratio(each)}" for batch, each in sorted(race.results.items()))


def _ratio(result: RaceResult | None) -> str:
    if not result:
        return "no result"
    if not result.speedup:
        return result.route
    return f"{result.speedup:.2f}x" + " (stock)" * (result.route == "stock")
