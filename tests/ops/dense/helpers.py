from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from sglang_wavefill import gqa_decode, mla_decode
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.decoder import DenseDecoder, MetadataBuffers
from sglang_wavefill.ops.dense.params import FP8S, DenseParams, KernelKey, latent_and_rope, spec_of
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.reference import (
    dense_decode_reference,
    full_rows,
    moved,
    random_params,
    run_arguments,
)
from sglang_wavefill.ops.dense.selftest import run_poisoned
from sglang_wavefill.ops.dense.sharing.table import table_size
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, KERNELS, assert_matches, checked, ints, on_gpu

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, *FP8S
# The search is slow in the interpreter, and selects another kernel only on a GPU.
AS_SERVED = {"share_prefixes": DEVICE == "cuda"}
FAMILIES = ["gqa", "mla"]
MAX_VALUES_FOR_THE_CPU = 1 << 24


def gqa(heads=8, kv_heads=2, dim=128, v_dim=None, dtype=BF16, cache=None, **features):
    spec = DenseSpec(heads, kv_heads, dim, v_dim or dim, fp8=cache in FP8S)
    return KernelKey(spec, dtype, cache or dtype, **features)


def mla(heads=16, v_dim=512, rope=64, dtype=BF16, cache=None):
    return KernelKey(
        DenseSpec(heads, 1, v_dim + rope, v_dim, True, cache in FP8S), dtype, cache or dtype
    )


def drafting(key, tokens, window=0):
    return replace(key, spec=replace(key.spec, tokens=tokens, window=window))


def usual(family, **options):
    return {"gqa": gqa, "mla": mla}[family](**options)


# One for each way through the kernels. More than 16 queries take the tall one.
KEYS = [gqa(), mla(), drafting(gqa(), 4), *on_gpu(drafting(gqa(8, 1), 4), drafting(mla(), 4))]
FP8_KEYS = [gqa(cache=E4M3), mla(cache=E4M3), *on_gpu(drafting(gqa(8, 1, cache=E4M3), 4))]


def each_key(keys):
    return pytest.mark.parametrize("key", keys, ids=lambda key: str(key.spec))


def params_of(key, lengths, **options):
    return random_params(key, lengths, DEVICE, **options)


def flat_params(key, values, lists):
    """q is zero, so a request's result is the mean of its slots' `values`. Others are NaN.

    Later draft tokens bring no key, so that every token sees the whole list.
    """
    spec = key.spec
    lists = [slots + [-1] * (spec.tokens - 1) for slots in lists]

    def cache(dim):
        rows = torch.full((max(values) + 1, spec.kv_heads, dim), torch.nan, device=DEVICE)
        rows[[*values]] = torch.tensor([*values.values()], device=DEVICE).float()[:, None, None]
        return rows.to(key.cache_dtype)

    rows = len(lists) * spec.tokens
    q = torch.zeros(rows, spec.heads, spec.dim, dtype=key.dtype, device=DEVICE)
    indexing = ints([0, *accumulate(map(len, lists))]), ints([s for slots in lists for s in slots])
    if spec.mla:
        columns = *latent_and_rope(q, spec.v_dim), *latent_and_rope(cache(spec.dim), spec.v_dim)
        return DenseParams(*columns, *indexing, 1.0, tokens=spec.tokens)
    caches = cache(spec.dim), cache(spec.v_dim)
    return DenseParams(q, None, *caches, *indexing, 1.0, tokens=spec.tokens)


def solve(params, use_gluon, parts, lse=None, **overrides):
    """Exactly that many parts, with NaN in the output and the scratch."""
    gpu, overrides = describe_gpu(params.q.device), Overrides(**AS_SERVED | overrides)
    plan = plan_dense(gpu, spec_of(params), params.batch, overrides)
    return run_poisoned(params, replace(plan, partitions=parts, min_keys=1), use_gluon, lse)


def dense_decoder(*keys, sms=None, use_gluon=KERNELS[-1], **overrides):
    """One that has checked these keys, as an engine's has."""
    gpu, specs = describe_gpu(torch.device(DEVICE), sms), [key.spec for key in keys]
    decoder = DenseDecoder(specs, DEVICE, gpu=gpu, overrides=Overrides(**AS_SERVED | overrides))
    return checked(decoder, keys, use_gluon)


def by_decoder(decoder, params, spec=None, schedule=None):
    """One whole step of one layer, as an engine runs it."""
    lists = params.indptr, params.indices
    schedule = ints([-1] * table_size(params.batch)) if schedule is None else schedule
    plan, buffers = decoder.plan(params.batch, spec), MetadataBuffers(*lists, schedule)
    return decoder.run(decoder.prepare(plan, *lists, buffers=buffers), **run_arguments(params))


def by_public_function(params):
    lists, options = (
        (params.indptr, params.indices),
        {"sm_scale": params.scale, "draft_tokens": params.tokens},
    )
    if params.q_rope is None:
        return gqa_decode(
            params.q, params.k, params.v_or_rope, *lists, window=params.window, **options
        )
    return mla_decode(
        full_rows(params.q, params.q_rope), full_rows(params.k, params.v_or_rope), *lists, **options
    )


def assert_right(result, params):
    # The reference synchronises at every row, which on a shared card costs more than the sums.
    if params.k.numel() <= MAX_VALUES_FOR_THE_CPU:
        result, params = result.cpu(), moved(params, "cpu")
    assert_matches(result, dense_decode_reference(params))
