"""Times an SGLang server's decode step with and without the search for shared prefixes.

Two servers differ by more than the search costs, so one server captures the same step both ways.
"""

import json
import statistics
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

from block_variants import capture_in_sglang, is_timed, replay_times
from torch.cuda import CUDAGraph

MARK = "sharing times"
CAPTURES = 2  # Their spread shows what two captures of one step differ by.


class Step(NamedTuple):
    """Our graph of the lists and schedule, and SGLang's of the model."""

    graphs: tuple[CUDAGraph, ...]

    def replay(self) -> None:
        for graph in self.graphs:
            graph.replay()


def time_sharing(runner: Any, batch: Any, *_: Any, **__: Any) -> None:
    rows = batch.batch_size
    if rows not in runner.capture_bs or not is_timed(rows):
        return
    steps = {
        f"{setting} {index}": capture(runner, rows, shares=setting == "on")
        for index in range(CAPTURES)
        for setting in ("off", "on")
    }
    runner.load_batch(batch)
    us = replay_times(steps)
    off, on = ([t for name, t in us.items() if name.startswith(each)] for each in ("off", "on"))
    cost = statistics.fmean(on) / statistics.fmean(off) - 1
    print(MARK, json.dumps({"batch": rows, "off": off, "on": on, "cost": cost}), flush=True)


def capture(runner: Any, rows: int, shares: bool) -> Step:
    backend = runner.model_runner.attn_backend
    builder, decoder = backend._metadata_builder, backend.decoder
    builder._graphs = {}
    unshared = patch.object(decoder, "overrides", decoder.overrides.unshared)
    with nullcontext() if shares else unshared:
        model = capture_in_sglang(runner, rows)
    ((lists, metadata),) = builder._graphs.values()
    assert all(bool(each.attention.plan.sharing) <= shares for each in metadata.values())
    return Step((lists, model))
