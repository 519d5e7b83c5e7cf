"""Times a server's decode step with parts of the fused block left out, from inside its scheduler.

A piece overlaps with its neighbours and with other streams, so its own time says little. Only a
whole step shows whether it helps. This captures the same step once for each choice of parts.
"""

import json
import statistics
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

RUNNER_MODULE = "sglang.srt.model_executor.runner.decode_cuda_graph_runner"
TIMED_STEP = 6  # By then each request has its own token, and so its own experts.
ROUNDS, REPLAYS = 7, 3
steps_seen: Counter[int] = Counter()


def time_variants(runner: Any, batch: Any, *_: Any, **__: Any) -> None:
    """Print the times of one step at each captured batch size, just before it runs."""
    from sglang_wavefill.engines.common.status import publisher

    rows = batch.batch_size
    steps_seen[rows] += 1
    if rows not in runner.capture_bs or steps_seen[rows] != TIMED_STEP:
        return
    parts = publisher.status.fused_block[rows]
    left_out = {"none": parts, "all": [], **{part: [part] for part in parts}}
    if "wo_a" in parts:  # Without it alone, the switch takes its place.
        left_out["wo_a, uncopied_wo_a"] = ["wo_a", "uncopied_wo_a"]
    graphs = {name: capture_without(runner, rows, each) for name, each in left_out.items()}
    us = replay_times(runner, batch, graphs)
    record = {"batch": rows, "none": us.pop("none"), "all": us.pop("all"), "without": us}
    print("block times", json.dumps(record), flush=True)


def capture_without(runner: Any, rows: int, parts: Collection[str]) -> torch.cuda.CUDAGraph:
    from sglang.srt.distributed.parallel_state import graph_capture
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

    from sglang_wavefill.engines.common.block import fused

    def plan(gpu: Any, specs: Any, rows: int, setting: bool, refused: Any, switches: Any) -> Any:
        refused = dict.fromkeys([*refused, *parts], "left out")
        return plan_block(gpu, specs, rows, setting, refused, switches)

    plan_block = fused.plan_block
    with (
        patch.object(fused, "plan_block", plan),
        patch.object(runner, "capture_bs", [rows]),
        patch(f"{RUNNER_MODULE}.freeze_gc", nullcontext),  # It takes longer than the capture.
        # Torch has 32 streams, so a new one would in time be one of the model's side streams.
        patch(f"{RUNNER_MODULE}.graph_capture", partial(graph_capture, runner.stream)),
        model_capture_mode(),
    ):
        runner.capture()
    graph: torch.cuda.CUDAGraph = runner.backend._graphs[runner._make_graph_key(rows)]
    return graph


def replay_times(
    runner: Any, batch: Any, graphs: Mapping[str, torch.cuda.CUDAGraph]
) -> dict[str, float]:
    """Return each graph's median time in µs. They take turns, so that drift cancels."""
    runner.load_batch(batch)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for name, graph in [*graphs.items()] * ROUNDS:
        graph.replay()  # The host gets ahead of the GPU meanwhile.
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        samples[name].append(start.elapsed_time(end) * 1_000 / REPLAYS)
    return {name: round(statistics.median(each), 1) for name, each in samples.items()}
