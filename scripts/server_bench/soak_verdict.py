"""What a soak showed, and which of its requirements that leaves unmet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from soak_gauges import Reading
from soak_load import Tally

OURS = "sglang_wavefill."
# The prefix cache's tree is allocated as it grows. Torch and malloc keep freed blocks, and a late
# compile of the engine's takes host memory.
MAX_GROWTH_MIB = {"allocated": 8, "reserved": 256, "scheduler_rss": 256, "http_rss": 128}
MAX_ERRORS_SAVED, ERROR_WIDTH = 10, 300
DECODE_LINE = re.compile(r"Decode batch.*?#running-req: (\d+).*?graph: (True|False)")
ERROR_LINE = re.compile(r"Traceback|Error\b|CUDA error|hit an exception")


def gather_evidence(
    warm_up: Tally, tally: Tally, readings: Sequence[Reading], log: Sequence[str],
    largest_graph: int,
) -> dict[str, Any]:  # fmt: skip
    """Summarise a soak's tallies, readings and log.

    The readings follow the start, the warm-up and each leg. A warm-up's faults count too.
    """
    ready, warm, *_, end = readings
    errors = [*warm_up.errors, *tally.errors, *filter(ERROR_LINE.search, log[ready.log_lines :])]
    steps = [found for line in log[warm.log_lines :] if (found := DECODE_LINE.search(line))]
    graphed, eager = ([int(s[1]) for s in steps if s[2] == word] for word in ("True", "False"))
    plans = {batch: plan for rank in end.info.ranks for batch, plan in rank.plans.items()}
    late = end.compiles - warm.compiles
    return {
        "requests": {name: n for name, n in asdict(tally).items() if name != "errors"}
        | {"not_finite": warm_up.not_finite + tally.not_finite},
        "errors": len(errors),
        "first_errors": [error[:ERROR_WIDTH] for error in errors[:MAX_ERRORS_SAVED]],
        "logged_steps": {
            "in_graphs": len(graphed),
            "beyond_graphs": sum(batch > largest_graph for batch in eager),
            "largest_batch": max(graphed + eager, default=0),
        },
        "multi_stream_calls": end.multi_stream_calls,
        "wavefill": {
            "problem": end.info.problem,
            "warnings": [line for line in log if "wavefill: " in line],
            "largest_planned_batch": max(plans, default=0),
            "reads_saved": sum(rank.sharing.reads_saved for rank in end.info.ranks if rank.sharing),
            "routes": sorted({f"{s.layer} {s.route}" for plan in plans.values() for s in plan}),
        },
        "memory_mib": {
            name: [reading.memory_mib[name] for reading in readings[1:]] for name in MAX_GROWTH_MIB
        },
        "most_growth_mib": MAX_GROWTH_MIB,
        "compiles": {
            "ours_at_start": _ours(ready.compiles).total(),
            "ours_in_warm_up": _ours(warm.compiles - ready.compiles),
            "ours_after_warm_up": _ours(late),
            "engine_after_warm_up": late - _ours(late),
        },
    }


def unmet(evidence: dict[str, Any], overlap: bool, largest_graph: int) -> list[str]:
    requests, steps = evidence["requests"], evidence["logged_steps"]
    wavefill, compiles = evidence["wavefill"], evidence["compiles"]
    routes, dense = wavefill["routes"], "overlap_scheduler" in evidence
    overlapped = evidence["overlap_scheduler" if dense else "multi_stream_calls"]
    met = {
        "no error": not evidence["errors"],
        "no NaN": not requests["not_finite"],
        "aborts": requests["aborted_while_decoding"],
        "a one-token prompt": requests["one_token_prompts"],
        "the context limit": requests["reached_the_limit"],
        "prefix-cache hits": requests["cached_tokens"],
        "shared prefixes": not dense or wavefill["reads_saved"],
        "retraction": requests["retracted_and_finished"],
        "graph replays": steps["in_graphs"],
        "batches beyond the largest graph": steps["beyond_graphs"],
        "the overlap setting": bool(overlapped) == overlap,
        "our kernels": not wavefill["problem"]
        and wavefill["largest_planned_batch"] > largest_graph
        and (dense or "indexer ours" in routes)
        and all(route.endswith(" ours") for route in routes),
        "no fallback": not wavefill["warnings"],
        # Without those of the start-up check, silence could mean that the listener is deaf.
        "compiles are seen": compiles["ours_at_start"],
        "no compile of ours": not compiles["ours_after_warm_up"],
    }
    for name, sizes in evidence["memory_mib"].items():
        met[f"no growth in {name}"] = sizes[-1] - sizes[0] <= MAX_GROWTH_MIB[name]
    return [requirement for requirement, held in met.items() if not held]


def _ours(compiles: Counter[str]) -> Counter[str]:
    return Counter({name: count for name, count in compiles.items() if name.startswith(OURS)})
