"""Graphs, streams and probes that the sparse and the dense GPU tests share."""

from functools import partial

import torch
import triton
import triton.language as tl


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def replays(call, times):
    """The result of each replay of one capture, cleared beforehand."""
    graph, result = capture(call)
    for _ in range(times):
        result.zero_()
        graph.replay()
        yield result


def allocations_without_sync(call):
    """How many tensors `call` allocates. Raises if it synchronises."""
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def wrong_outputs_when_racing(calls):
    """`calls` maps a value to a call that should give only that. Each replays on its own stream."""

    def count_wrong(call, value, wrong):
        wrong.add_((call() != value).sum())

    lanes = []
    for value, call in calls.items():
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        step = partial(count_wrong, call, value, wrong)
        step()
        lanes.append((torch.cuda.Stream(), capture(step)[0], wrong))
    torch.cuda.synchronize()
    for _ in range(3_000):
        for stream, graph, _ in lanes:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    return [wrong.item() for *_, wrong in lanes]


@triton.jit
def rewrite_late(indices, lengths):
    """Lets the next kernel start at once, and changes its inputs a millisecond later."""
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; nanosleep.u32 1000000; // $0",
        "=r", [], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    tl.store(indices + tl.arange(0, 128), 2)
    tl.store(lengths, 128)
