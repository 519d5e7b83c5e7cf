"""`return_lse` through every public way in, and `pack_pages`."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from sglang_wavefill import (
    DenseDecoder,
    SparseDecoder,
    gqa_decode,
    merge_states,
    mla_decode,
    pack_pages,
    sparse_decode,
)
from tests.helpers import DEVICE, assert_matches, ints, key_dim

from .calls import (
    FEW_CTAS,
    GQA,
    MLA,
    QUICKLY,
    SCALE,
    Listed,
    assert_same_bits,
    assert_state,
    listed,
    normal,
    paged,
    unpack,
)

LAYOUTS = "v4", "dsa", "dsa_bf16"


def by_function(layer, **options):
    options |= {"sm_scale": SCALE, **FEW_CTAS}
    if isinstance(layer, Listed):
        return sparse_decode(layer.q, layer.caches, **options)
    if layer.spec.mla:
        return mla_decode(layer.q, layer.k, **layer.table, v_dim=layer.spec.v_dim, **options)
    return gqa_decode(layer.q, *layer.caches, **layer.table, **options)


def by_class(layer, **options):
    if isinstance(layer, Listed):
        decoder = SparseDecoder(layer.spec, DEVICE, **QUICKLY)
        meta = decoder.prepare(decoder.plan(len(layer.q)), layer.caches)
        return decoder.run(meta, layer.q, layer.caches, sm_scale=SCALE, **options)
    decoder = DenseDecoder(layer.spec, DEVICE, **QUICKLY)
    meta = decoder.prepare(decoder.plan(len(layer.q)), **layer.table, cache=layer.k)
    return decoder.run(meta, layer.q, *layer.caches, sm_scale=SCALE, **options)


def layer_of(kind):
    return listed(kind) if kind in LAYOUTS else paged({"gqa": GQA, "mla": MLA}[kind])


def sinks_if(wanted):
    """A model holds its sinks as a parameter."""
    return {"sinks": torch.nn.Parameter(normal(4, dtype=torch.float32))} if wanted else {}


each_way = pytest.mark.parametrize("way", [by_function, by_class])


@pytest.mark.full(sample=3)
@each_way
@pytest.mark.parametrize(
    ("kind", "sinks"), [("gqa", 0), ("gqa", 1), ("mla", 0), ("v4", 0), ("v4", 1), ("dsa", 0)]
)
def test_the_lse_is_natural_and_counts_the_sink(way, kind, sinks):
    layer, options = layer_of(kind), sinks_if(sinks)
    out, lse = way(layer, return_lse=True, **options)
    assert_state((out, lse), layer.answer(**options))
    assert not out[1].any() and (sinks or (lse[1] == -math.inf).all())


@pytest.mark.full
@pytest.mark.parametrize("kind", ["gqa", "mla", "v4"])
def test_given_tensors_are_filled_and_returned(kind):
    layer = layer_of(kind)
    wanted = by_class(layer, return_lse=True)
    out, lse = (torch.full_like(each, math.nan) for each in wanted)
    assert by_class(layer, out=out, lse=lse) is out
    assert_same_bits((out, lse), wanted)
    assert by_function(layer, out=out.zero_(), return_lse=True)[0] is out
    assert_same_bits(out, wanted[0])


def assert_no_keys(state, sinks=None):
    out, lse = state
    wanted = torch.full_like(lse, -math.inf) if sinks is None else sinks.detach().expand_as(lse)
    torch.testing.assert_close(lse, wanted)
    assert not out.any() and not out.requires_grad and not lse.requires_grad


@pytest.mark.full(sample=4)
@each_way
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("empty", ["table", "cache", "page", "lengths"])
def test_dense_attention_to_nothing(way, sinks, empty):
    layer, options = paged(), sinks_if(sinks)
    changes = {
        "table": {"block_table": layer.block_table[:, :0]},
        "cache": {"k": layer.k[:0], "v": layer.v[:0]},
        "page": {"k": layer.k[:, :0], "v": layer.v[:, :0]},
        "lengths": {"seq_lens": ints([0, 0, 0])},
    }
    out = torch.full_like(layer.q, math.nan)
    state = way(replace(layer, **changes[empty]), out=out, return_lse=True, **options)
    assert_no_keys(state, **options)


@pytest.mark.parametrize("sinks", [False, True])
def test_an_empty_list_of_slots(sinks):
    layer, options = paged(), sinks_if(sinks)
    state = gqa_decode(layer.q, *layer.slots, ints([0] * 4), ints([]), return_lse=True, **options)
    assert_no_keys(state, **options)


@pytest.mark.full(sample=1)
@each_way
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("empty", ["lists", "pages"])
def test_sparse_attention_to_nothing(way, sinks, empty):
    layer, options = listed(width=0 if empty == "lists" else 64), sinks_if(sinks)
    if empty == "pages":
        layer.caches = [replace(layer.caches[0], pages=pack_pages(normal(0, 512), 4))]
    assert_no_keys(way(layer, return_lse=True, **options), **options)


@pytest.mark.parametrize("kind", ["gqa", "mla", "v4"])
def test_a_batch_of_no_rows(kind):
    layer = layer_of(kind)
    layer.q = layer.q[:0]
    if kind == "v4":
        (cache,) = layer.caches
        layer.caches = [replace(cache, indices=cache.indices[:0], lengths=cache.lengths[:0])]
    else:
        layer.block_table, layer.seq_lens = layer.block_table[:0], layer.seq_lens[:0]
    state = by_function(layer, return_lse=True)
    out, lse = merge_states(*state, *state)
    assert out.shape[:2] == lse.shape == (0, 4)


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(("kind", "sinks"), [("gqa", 0), ("gqa", 1), ("mla", 0), ("v4", 1)])
def test_two_halves_merge_into_the_whole(kind, sinks):
    layer, options = layer_of(kind), sinks_if(sinks)
    if kind == "v4":
        (c,) = layer.caches
        first = replace(layer, caches=[replace(c, lengths=c.lengths.clamp(max=8))])
        rest = replace(layer, caches=[replace(c, indices=c.indices[:, 8:], lengths=c.lengths - 8)])
    else:
        first = replace(layer, seq_lens=layer.seq_lens.clamp(max=8))
        rest = replace(layer, block_table=layer.block_table[:, 2:], seq_lens=layer.seq_lens - 8)
    halves = *by_function(first, return_lse=True, **options), *by_function(rest, return_lse=True)
    assert_state(merge_states(*halves), layer.answer(**options))


@pytest.mark.full
@each_way
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_dsas_rope_columns_may_be_apart(way, layout):
    layer = listed(layout)
    q, q_rope = (part.contiguous() for part in layer.q.split(512, 2))
    assert_state(way(replace(layer, q=q), q_rope=q_rope, return_lse=True), layer.answer())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 3, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_packed_pages_hold_the_keys_and_then_zeros(layout, page_size, dtype):
    keys = normal(70, 640, dtype=dtype)[:, : key_dim(layout)]
    keys[3], keys[4] = 0, keys[4] * 1e4
    stored = unpack(pack_pages(keys, page_size, layout), page_size, layout)
    assert len(stored) == math.ceil(70 / page_size) * page_size and not stored[70:].any()
    keys, rounding = keys.cpu().double(), 2**-8 if layout == "dsa_bf16" else 2**-4
    assert ((stored[:70] - keys).norm(dim=1) <= rounding * keys.norm(dim=1)).all()


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_packed_pages_are_decoded(layout, page_size):
    layer = listed(layout, page_size=page_size)
    assert_matches(by_function(layer).cpu(), layer.answer()[0])


@pytest.mark.full
def test_calls_from_before_block_tables_still_work():
    """They name the lists, may give NumPy's numbers, and get a lone tensor back."""
    layer = paged(replace(GQA, window=6, tokens=2))
    (k, v), (indptr, indices) = layer.slots, layer.lists
    out = gqa_decode(
        q=layer.q, k_cache=k, v_cache=v, kv_indptr=indptr.long(), kv_indices=indices,
        sm_scale=np.float32(SCALE), logit_cap=30, sinks=None, k_scale=2, v_scale=np.float64(3),
        draft_tokens=2, window=6, nsplit=np.int64(2), out=None,
    )  # fmt: skip
    assert_matches(out.cpu(), layer.answer(SCALE * 2, v_scale=3, logit_cap=30)[0])
    for dim in (576, 512):
        layer = paged(replace(MLA, dim=dim, v_dim=512))
        out = mla_decode(layer.q, *layer.slots, *layer.lists, sm_scale=SCALE, kv_scale=2, nsplit=1)
        assert_matches(out.cpu(), layer.answer(SCALE * 2, v_scale=2)[0])
