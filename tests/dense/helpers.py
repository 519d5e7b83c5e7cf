from dataclasses import replace
from itertools import accumulate

import torch

from sglang_wavefill.decode.dense.arguments import FP8S, layer_of
from sglang_wavefill.decode.dense.check import run_poisoned
from sglang_wavefill.decode.dense.kind import Kind
from sglang_wavefill.decode.dense.synthetic import random_call
from sglang_wavefill.decode.device import describe_gpu
from sglang_wavefill.kernels.dense.call import DenseCall, latent_and_rope
from sglang_wavefill.kernels.dense.reference import dense_decode_reference
from sglang_wavefill.planner.dense.layers import DenseLayer
from sglang_wavefill.planner.dense.plan import plan_dense
from sglang_wavefill.planner.pins import Pins
from tests.helpers import DEVICE, assert_matches, ints

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, *FP8S
FAMILIES = ["gqa", "mla"]


def gqa(heads=8, kv_heads=2, dim=128, v_dim=None, dtype=BF16, cache=None, **features):
    layer = DenseLayer(heads, kv_heads, dim, v_dim or dim, fp8=cache in FP8S)
    return Kind(layer, dtype, cache or dtype, **features)


def mla(heads=16, v_dim=512, rope=64, dtype=BF16, cache=None):
    return Kind(
        DenseLayer(heads, 1, v_dim + rope, v_dim, True, cache in FP8S), dtype, cache or dtype
    )


def drafting(kind, tokens, window=0):
    return replace(kind, layer=replace(kind.layer, tokens=tokens, window=window))


def usual(family, **options):
    return {"gqa": gqa, "mla": mla}[family](**options)


def call_of(kind, lengths, **options):
    return random_call(kind, lengths, DEVICE, **options)


def flat_call(kind, values, lists):
    """q is zero, so a request's result is the mean of its slots' `values`. Others are NaN."""
    layer = kind.layer

    def cache(dim):
        rows = torch.full((max(values) + 1, layer.kv_heads, dim), torch.nan, device=DEVICE)
        rows[[*values]] = torch.tensor([*values.values()], device=DEVICE).float()[:, None, None]
        return rows.to(kind.cache_dtype)

    q = torch.zeros(len(lists), layer.heads, layer.dim, dtype=kind.dtype, device=DEVICE)
    indexing = ints([0, *accumulate(map(len, lists))]), ints([s for slots in lists for s in slots])
    if layer.mla:
        columns = *latent_and_rope(q, layer.v_dim), *latent_and_rope(cache(layer.dim), layer.v_dim)
        return DenseCall(*columns, *indexing, 1.0)
    return DenseCall(q, None, cache(layer.dim), cache(layer.v_dim), *indexing, 1.0)


def solve(call, tuned, parts, **pins):
    """Exactly that many parts, with NaN in the output and the scratch."""
    plan = plan_dense(describe_gpu(call.q.device), layer_of(call), call.batch, Pins(**pins))
    return run_poisoned(call, replace(plan, parts=parts, least_keys=1), tuned)


def assert_right(result, call):
    assert_matches(result, dense_decode_reference(call))
