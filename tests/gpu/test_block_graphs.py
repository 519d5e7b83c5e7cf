"""The block's kernels as a server runs them: overlapping, in a graph, and on two streams."""

import pytest
import torch
import triton
import triton.language as tl

from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.plan import plan_block
from sglang_wavefill.ops.block.reference import random_inputs, random_weights
from sglang_wavefill.ops.block.wins import flash_pieces
from sglang_wavefill.ops.common.device import describe_gpu

from .helpers import capture, wrong_outputs_when_racing

pytestmark = pytest.mark.gpu

KINDS = [spec.kind for spec in flash_pieces(16)]


@triton.jit
def copy_late(source, target, count):
    """Lets the next kernel start at once, and writes its input a millisecond later."""
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; nanosleep.u32 1000000; // $0",
        "=r", [], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    for first in range(0, count, 1_024):
        offsets = first + tl.arange(0, 1_024)
        tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def piece(kind, rows):
    gpu = describe_gpu(torch.device("cuda", torch.cuda.current_device()))
    plan = plan_block(gpu, flash_pieces(16), rows, True).ours[kind]
    weights = random_weights(plan.spec, "cuda")
    inputs = random_inputs(plan.spec, weights, rows)
    return plan, weights, inputs, run_piece(plan, weights, *inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_only_weights_and_positions_are_read_before_the_previous_kernel_ends(kind):
    plan, weights, inputs, expected = piece(kind, 3)
    for index, real in enumerate(inputs[:1] if kind == "wo_a" else inputs):
        late = torch.zeros_like(real)

        def step(index=index, real=real, late=late):
            late.zero_()
            copy_late[(1,)](real, late, real.numel())
            return run_piece(plan, weights, *inputs[:index], late, *inputs[index + 1 :])

        step()
        graph, results = capture(step)
        graph.replay()
        assert all(map(torch.equal, results, expected)), index


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("kind", ["hyper_connection", "c4_wqkv_a", "wq_b", "wo_a"])
def test_every_replay_gives_the_same_bits_beside_another_stream(kind, rows):
    plan, weights, inputs, expected = piece(kind, rows)

    def differences():
        pairs = zip(run_piece(plan, weights, *inputs), expected, strict=True)
        return sum((result != right).sum() for result, right in pairs)

    assert wrong_outputs_when_racing({0: differences, 1: lambda: differences() + 1}) == [0, 0]
