"""The merge of two attention states, against float64."""

import math

import pytest
import torch

from sglang_wavefill.ops.common.merge_states import launch_merge_states, merge_states_reference
from tests.helpers import DEVICE, assert_lse_matches

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def random_states(rows, heads, dim, dtype):
    """Two outputs and their log-sum-exps, each with strides of its own."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    out_a = normal(rows, heads, dim + 3, dtype=dtype)[..., 1 : dim + 1]
    out_b = normal(heads, rows, dim, dtype=dtype).transpose(0, 1)
    return out_a, 5 * normal(heads, rows).T, out_b, normal(rows, heads, 2)[..., 1]


def merged(out_a, lse_a, out_b, lse_b):
    out, lse = out_a.new_full(out_a.shape, math.nan), lse_a.new_full(lse_a.shape, math.nan)
    launch_merge_states(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 128), (2, 3, 80), (1, 1, 1), (2, 1, 1_100)], ids=str)
def test_any_shape_dtype_and_strides(shape, dtype):
    states = random_states(*shape, dtype)
    (out, lse), (expected, expected_lse) = merged(*states), merge_states_reference(*states)
    assert_lse_matches(lse, expected_lse)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("merge", [merged, merge_states_reference])
def test_a_state_without_keys_leaves_exactly_the_other(merge, dtype):
    out_a, lse_a, out_b, lse_b = states = random_states(3, 5, 128, dtype)
    out_a[[0, 2]], lse_a[[0, 2]] = math.nan, -math.inf
    out_b[1:], lse_b[1:] = math.nan, -math.inf
    out, lse = merge(*states)
    assert (out[0] == out_b[0]).all() and (lse[0] == lse_b[0]).all()
    assert (out[1] == out_a[1]).all() and (lse[1] == lse_a[1]).all()
    assert (out[2] == 0).all() and lse[2].isneginf().all()


def test_a_far_larger_state_takes_all_the_weight():
    out_a, lse_a, *_ = states = random_states(2, 3, 80, torch.float32)
    lse_a[0], lse_a[1] = 1e4, math.inf
    out, lse = merged(*states)
    assert torch.equal(out, out_a) and torch.equal(lse, lse_a)


@pytest.mark.parametrize("shape", [(3, 5, 128), (2, 1, 1_100)], ids=str)
def test_the_result_may_overwrite_the_first_state(shape):
    states = random_states(*shape, torch.bfloat16)
    out, lse = merged(*states)
    launch_merge_states(*states, *states[:2])
    assert torch.equal(states[0], out) and torch.equal(states[1], lse)


@pytest.mark.gpu
@pytest.mark.big
def test_offsets_beyond_32_bits():
    out_a, lse_a, out_b, lse_b = states = random_states(3, 5, 128, torch.bfloat16)
    far_apart = out_a.new_empty(2**31 + 640).as_strided(out_a.shape, (2**30, 128, 1))
    far_apart.copy_(out_a)
    out, _ = merged(*states)
    launch_merge_states(far_apart, lse_a, out_b, lse_b, far_apart, lse_a)
    assert torch.equal(far_apart, out)
