"""Formats an A/B's results as text. The terminal and the HTML report use the same lines."""

from collections.abc import Iterator
from itertools import pairwise

from sglang_wavefill.printing import format_table

from .results import Results
from .summary import CONFIDENCE, ArmSummary, Ratio, Summary

INTERVALS_NOTE = (
    f"Ratios are of total tokens/s. An arm's intervals all hold together, with {CONFIDENCE:.0%} "
    "confidence."
)


def as_text(results: Results, summary: Summary) -> str:
    """Return the whole report, as the terminal shows it."""
    lines = [setup_line(results), workload_line(results)]
    if rows := table_rows(summary):
        lines += [format_table(rows), INTERVALS_NOTE]
    lines += [f"Note: {note}" for note in notes(summary)]
    for arm in summary.arms[1:]:
        lines += [answers_verdict(arm), speed_verdict(arm, summary.arms[0])]
    return "\n".join(lines) + "\n"


def setup_line(results: Results) -> str:
    """Name the model, the engine, the GPU, our version and the start time."""
    gpus = [run.status.gpu for run in results.runs if run.status and run.status.gpu]
    first = [f"{run.model}, {run.engine}" for run in results.runs[:1]]
    return "; ".join([*first, *gpus[:1], f"wavefill {results.wavefill}", results.started])


def workload_line(results: Results) -> str:
    """Describe the rounds, the requests and the prompts, in one sentence."""
    work = results.workload
    prompts = f"prompts from {work.prompts}"
    if work.prompt_tokens:
        prompts = f"{work.prompts} prompts of {work.prompt_tokens:,} tokens"
        prompts += " on average" * (work.prompts == "uneven")
    text = (
        f"{results.rounds} round(s); {work.requests_per_slot} request(s) per slot, of "
        f"{work.new_tokens:,} new tokens; {prompts}"
    )
    reported = (point.cached_share for run in results.runs for point in run.points)
    if shares := [share for share in reported if share is not None]:
        text += f", {sum(shares) / len(shares):.0%} of them served from the prefix cache"
    return text + "."


def table_rows(summary: Summary) -> list[dict[str, object]]:
    """Return a row for each arm at each concurrency, as cells by heading."""
    rows = [(row, arm.name) for arm in summary.arms for row in arm.rows]
    return [
        {
            "concurrency": row.concurrency,
            "arm": name,
            "tokens/s": f"{row.tokens_per_s:,.0f}",
            "per request": f"{row.request_tokens_per_s:.1f}",
            "p50 s": f"{row.latency_p50_s:.2f}",
            "ITL p50 ms": f"{row.itl_p50_ms:.2f}",
            "ITL p99 ms": f"{row.itl_p99_ms:.2f}",
            "errors": row.errors,
            "ratio": ratio_text(row.speed) if row.speed else "-",
            "verdict": row.speed.verdict if row.speed else "-",
        }
        for row, name in sorted(rows, key=lambda each: each[0].concurrency)
    ]


def speed_verdict(arm: ArmSummary, baseline: ArmSummary) -> str:
    """Say how an arm's overall speed compares with the baseline's.

    This line is often read alone, so it also says when the answers are not known to agree.
    """
    speed = "no verdict, for want of a whole run of each"
    if arm.overall:
        speed = f"{arm.overall.verdict}, {ratio_text(arm.overall)}"
    caveat = f", but its answers {_answers_verb(arm)}" * (arm.answers.verdict != "agree")
    return f"{arm.name} against {baseline.name}: {speed}{caveat}"


def answers_verdict(arm: ArmSummary) -> str:
    return f"Answers of {arm.name} {_answers_verb(arm)}: {arm.answers.reason}."


def notes(summary: Summary) -> Iterator[str]:
    """Yield the cautions, any fault in the baseline's own answers, and each fall in throughput."""
    yield from summary.cautions
    if summary.arms[0].answers.verdict == "differ":
        yield answers_verdict(summary.arms[0])
    for arm in summary.arms:
        for before, row in pairwise(arm.rows):
            if row.falls:
                fall = 1 - row.tokens_per_s / before.tokens_per_s
                yield (
                    f"Throughput of {arm.name} falls by {fall:.1%} as concurrency rises from "
                    f"{before.concurrency} to {row.concurrency}."
                )


def ratio_text(speed: Ratio) -> str:
    """Format a speed ratio with its confidence interval.

    >>> ratio_text(Ratio(ratio=1.1, low=1.05, high=1.152)), ratio_text(Ratio(ratio=1.1))
    ('1.100x (1.050 to 1.152)', '1.100x (one run)')
    """
    if speed.low is None or speed.high is None:
        return f"{speed.ratio:.3f}x (one run)"
    if speed.high > 10 * speed.low:
        return f"{speed.ratio:.3f}x (very wide)"
    return f"{speed.ratio:.3f}x ({speed.low:.3f} to {speed.high:.3f})"


def _answers_verb(arm: ArmSummary) -> str:
    return "are untested" if arm.answers.verdict == "untested" else arm.answers.verdict
