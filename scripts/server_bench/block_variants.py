"""Times a server's decode step with parts of the fused block left out, from inside its scheduler.

A piece overlaps with its neighbours and with other streams, so its own time says little. Only a
whole step shows whether it helps. This captures the same step once for each choice of parts.
"""

import json
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.cuda import CUDAGraph

RUNNER_MODULE = "sglang.srt.model_executor.runner.decode_cuda_graph_runner"
TIMED_STEP = 6  # By then each request has its own token, and so its own experts.
ROUNDS, REPLAYS = 7, 3
steps_seen: Counter[int] = Counter()


def time_sglang_step(runner: Any, batch: Any, *_: Any, **__: Any) -> None:
    rows = batch.batch_size
    if rows in runner.capture_bs and is_timed(rows):
        graphs = capture_variants(rows, partial(capture_in_sglang, runner, rows))
        runner.load_batch(batch)
        report(rows, replay_times(graphs))


def time_vllm_step(runner: Any, **inputs: Any) -> Any:
    """Time the step that vLLM's runner is about to replay, and leave its arguments unchanged."""
    rows = runner.input_batch.num_reqs
    if len(inputs["positions"]) == rows and is_timed(rows):
        capture = partial(capture_in_vllm, partial(runner.get_model(), **inputs))
        report(rows, replay_times(capture_variants(rows, capture)))
    return (runner,), inputs


def is_timed(rows: int) -> bool:
    steps_seen[rows] += 1
    return steps_seen[rows] == TIMED_STEP


def capture_variants(rows: int, capture: Callable[[], CUDAGraph]) -> dict[str, CUDAGraph]:
    """Return the step's graph with no part, with all, and without each in turn."""
    from sglang_wavefill.engines.common.status import publisher

    parts = publisher.status.fused_block[rows]
    left_out = {"none": parts, "all": [], **{part: [part] for part in parts}}
    if "wo_a" in parts:  # Without it alone, SGLang's switch takes its place.
        left_out["wo_a, uncopied_wo_a"] = ["wo_a", "uncopied_wo_a"]
    graphs = {}
    for name, each in left_out.items():
        with leaving_out(each):
            graphs[name] = capture()
    return graphs


def leaving_out(parts: Collection[str]) -> AbstractContextManager[Any]:
    from sglang_wavefill.engines.common.block import fused

    def plan(gpu: Any, specs: Any, rows: int, setting: bool, refused: Any, *rest: Any) -> Any:
        refused = dict.fromkeys([*refused, *parts], "left out")
        return plan_block(gpu, specs, rows, setting, refused, *rest)

    plan_block = fused.plan_block
    return patch.object(fused, "plan_block", plan)


def capture_in_sglang(runner: Any, rows: int) -> CUDAGraph:
    from sglang.srt.distributed.parallel_state import graph_capture
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

    with (
        patch.object(runner, "capture_bs", [rows]),
        patch(f"{RUNNER_MODULE}.freeze_gc", nullcontext),  # It takes longer than the capture.
        # Torch has 32 streams, so a new one would in time be one of the model's side streams.
        patch(f"{RUNNER_MODULE}.graph_capture", partial(graph_capture, runner.stream)),
        model_capture_mode(),
    ):
        runner.capture()
    graph: CUDAGraph = runner.backend._graphs[runner._make_graph_key(rows)]
    return graph


def capture_in_vllm(forward: Callable[[], Any]) -> CUDAGraph:
    forward()  # This compiles the stock kernels that the server's own graphs lack.
    graph = CUDAGraph()
    with torch.cuda.graph(graph):
        forward()
    return graph


def replay_times(graphs: Mapping[str, CUDAGraph]) -> dict[str, float]:
    """Return each graph's median time in µs. They take turns, so that drift cancels."""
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


def report(rows: int, us: dict[str, float]) -> None:
    record = {"batch": rows, "none": us.pop("none"), "all": us.pop("all"), "without": us}
    print("block times", json.dumps(record), flush=True)
