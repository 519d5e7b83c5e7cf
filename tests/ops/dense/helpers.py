from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from sglang_wavefill import gqa_decode, mla_decode
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import FP8S, DenseParams, KernelKey, latent_and_rope, layer_of
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.reference import dense_decode_reference, joined, moved, random_call
from sglang_wavefill.ops.dense.selftest import run_poisoned
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, assert_matches, ints, on_gpu

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, *FP8S
FAMILIES = ["gqa", "mla"]
MAX_VALUES_FOR_THE_CPU = 1 << 24


def gqa(heads=8, kv_heads=2, dim=128, v_dim=None, dtype=BF16, cache=None, **features):
    layer = DenseSpec(heads, kv_heads, dim, v_dim or dim, fp8=cache in FP8S)
    return KernelKey(layer, dtype, cache or dtype, **features)


def mla(heads=16, v_dim=512, rope=64, dtype=BF16, cache=None):
    return KernelKey(
        DenseSpec(heads, 1, v_dim + rope, v_dim, True, cache in FP8S), dtype, cache or dtype
    )


def drafting(kind, tokens, window=0):
    return replace(kind, layer=replace(kind.layer, tokens=tokens, window=window))


def usual(family, **options):
    return {"gqa": gqa, "mla": mla}[family](**options)


# One for each way through the kernels. On sm90, more than 16 queries take the wide one.
KINDS = [gqa(), mla(), drafting(gqa(), 4), *on_gpu(drafting(gqa(8, 1), 4), drafting(mla(), 4))]
FP8_KINDS = [gqa(cache=E4M3), mla(cache=E4M3), *on_gpu(drafting(gqa(8, 1, cache=E4M3), 4))]


def each_kind(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: str(kind.layer))


def call_of(kind, lengths, **options):
    return random_call(kind, lengths, DEVICE, **options)


def flat_call(kind, values, lists):
    """q is zero, so a request's result is the mean of its slots' `values`. Others are NaN.

    Later draft tokens bring no key, so that every token sees the whole list.
    """
    layer = kind.layer
    lists = [slots + [-1] * (layer.tokens - 1) for slots in lists]

    def cache(dim):
        rows = torch.full((max(values) + 1, layer.kv_heads, dim), torch.nan, device=DEVICE)
        rows[[*values]] = torch.tensor([*values.values()], device=DEVICE).float()[:, None, None]
        return rows.to(kind.cache_dtype)

    rows = len(lists) * layer.tokens
    q = torch.zeros(rows, layer.heads, layer.dim, dtype=kind.dtype, device=DEVICE)
    indexing = ints([0, *accumulate(map(len, lists))]), ints([s for slots in lists for s in slots])
    if layer.mla:
        columns = *latent_and_rope(q, layer.v_dim), *latent_and_rope(cache(layer.dim), layer.v_dim)
        return DenseParams(*columns, *indexing, 1.0, tokens=layer.tokens)
    caches = cache(layer.dim), cache(layer.v_dim)
    return DenseParams(q, None, *caches, *indexing, 1.0, tokens=layer.tokens)


def solve(call, tuned, parts, **overrides):
    """Exactly that many parts, with NaN in the output and the scratch."""
    plan = plan_dense(
        describe_gpu(call.q.device), layer_of(call), call.batch, Overrides(**overrides)
    )
    return run_poisoned(call, replace(plan, parts=parts, least_keys=1), tuned)


def by_public_function(call):
    lists, options = (
        (call.indptr, call.indices),
        {"sm_scale": call.scale, "draft_tokens": call.tokens},
    )
    if call.q_rope is None:
        return gqa_decode(call.q, call.k, call.v_or_rope, *lists, window=call.window, **options)
    return mla_decode(
        joined(call.q, call.q_rope), joined(call.k, call.v_or_rope), *lists, **options
    )


def assert_right(result, call):
    # The reference synchronises at every row, which on a shared card costs more than the sums.
    if call.k.numel() <= MAX_VALUES_FOR_THE_CPU:
        result, call = result.cpu(), moved(call, "cpu")
    assert_matches(result, dense_decode_reference(call))
