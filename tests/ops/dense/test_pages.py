"""`gqa_decode` and `mla_decode` on block tables, with their scales and their parts apart."""

import random
from dataclasses import replace

import pytest
import torch

from sglang_wavefill import DenseSpec, gqa_decode, mla_decode
from sglang_wavefill.ops.dense.arguments import as_slots, paging_of
from tests.helpers import DEVICE, on_gpu
from tests.ops.calls import FEW_CTAS, GQA, MLA, SCALE, assert_same_bits, assert_state, normal, paged

from .helpers import E4M3, E5M2

DEEPSEEK = DenseSpec(16, 1, 576, 512, mla=True)


def each_spec(*specs):
    return pytest.mark.parametrize("spec", specs, ids=str)


both = each_spec(GQA, MLA, *on_gpu(DenseSpec(32, 8, 128, 128), DEEPSEEK))


def decode(layer, *caches, **options):
    spec, caches = layer.spec, caches or layer.caches
    usual = {"sm_scale": SCALE, "draft_tokens": spec.tokens, "return_lse": True}
    options = layer.table | FEW_CTAS | usual | options
    if spec.mla:
        return mla_decode(layer.q, *caches, **{"v_dim": spec.v_dim} | options)
    return gqa_decode(layer.q, *caches, window=spec.window, **options)


@pytest.mark.full(sample=2)
@both
@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_any_page_size(spec, page_size):
    layer = paged(spec, (130, 0, 1, 64), page_size)
    assert_state(decode(layer), layer.answer())


@pytest.mark.full
@both
@pytest.mark.parametrize(("length", "page_size"), [(1, 1), (5, 16)])
def test_a_cache_of_one_page(spec, length, page_size):
    layer = paged(spec, [length], page_size, spare=0)
    assert len(layer.k) == 1
    assert_state(decode(layer), layer.answer())


def heads_first(cache):
    return cache.transpose(1, 2).contiguous().transpose(1, 2)


VIEWS = {
    "HND": lambda k, v: (heads_first(k), heads_first(v)),
    "both in a page": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "both in a page, HND": lambda k, v: (
        torch.stack([k.transpose(1, 2), v.transpose(1, 2)], 1).transpose(2, 3).unbind(1)
    ),
    "both in a row": lambda k, v: torch.cat([k, v], 3).chunk(2, 3),
    "one after the other": lambda k, v: torch.stack([k, v]).unbind(),
    "tokens outermost": lambda k, v: [
        c.transpose(0, 1).contiguous().transpose(0, 1) for c in (k, v)
    ],
}


@pytest.mark.full(sample=2)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("page_size", [3, *on_gpu(1, 16)])
def test_caches_may_be_views(view, page_size):
    layer = paged(page_size=page_size)
    assert_state(decode(layer, *view(layer.k, layer.v)), layer.answer())


@pytest.mark.full
@each_spec(DenseSpec(4, 2, 192, 128), *on_gpu(DenseSpec(4, 2, 64, 128)))
def test_keys_and_values_may_differ_in_dim(spec):
    layer = paged(spec)
    assert_state(decode(layer), layer.answer())
    assert_state(decode(layer, *VIEWS["HND"](layer.k, layer.v)), layer.answer())


@pytest.mark.full
@both
def test_int64_tables_and_slot_lists_give_the_same_bits(spec):
    layer = paged(spec)
    wanted = decode(layer)
    assert_same_bits(decode(layer, **{n: t.long() for n, t in layer.table.items()}), wanted)
    by_slot = decode(layer, *layer.slots, *layer.lists, block_table=None, seq_lens=None)
    assert_same_bits(by_slot, wanted)


@pytest.mark.full
@both
@pytest.mark.parametrize("cache", [E4M3, *on_gpu(E5M2)])
def test_fp8_pages(spec, cache):
    layer = paged(spec, cache=cache)
    scales = {"kv_scale": 0.5} if spec.mla else {"k_scale": 0.5, "v_scale": 0.5}
    assert_state(decode(layer, **scales), layer.answer(SCALE * 0.5, v_scale=0.5))


@pytest.mark.full(sample=1)
@each_spec(
    *(replace(GQA, window=w, tokens=t) for w, t in ((1, 1), (6, 1), (999, 1), (0, 3), (6, 3))),
    replace(MLA, tokens=3),
)
def test_windows_and_draft_tokens(spec):
    layer = paged(spec, (21, 2, 0, 7))  # One request has fewer keys than draft tokens.
    assert_state(decode(layer), layer.answer())


@pytest.mark.full
def test_sinks_and_a_cap_on_pages():
    layer, options = paged(), {"sinks": normal(4, dtype=torch.float32), "logit_cap": 1.5}
    assert_state(decode(layer, **options), layer.answer(**options))


@pytest.mark.full
@both
def test_entries_past_the_length_are_not_read(spec):
    layer = paged(spec)
    wider = torch.cat([layer.block_table] * 2, 1)
    wider[wider < 0] = 2**31 - 1
    assert_state(decode(layer, block_table=wider[:, :-3]), layer.answer())


@pytest.mark.full
@both
def test_a_page_of_minus_one_has_no_keys(spec):
    layer = paged(spec, (21, 3, 5))
    layer.block_table[0, 1] = layer.block_table[1, 0] = -1
    for rows in (layer.keys, layer.values):
        rows[:2] = torch.cat([rows[0][:4], rows[0][8:]]), rows[1][:0]
    assert_state(decode(layer), layer.answer())


@pytest.mark.full(sample=1)
@each_spec(GQA, MLA, replace(GQA, window=6))
@pytest.mark.parametrize(("dtype", "huge"), [(torch.int32, 2**31 - 1), (torch.int64, 2**32 + 1)])
def test_a_length_is_held_within_its_row_and_spares_its_neighbours(spec, dtype, huge):
    layer = paged(spec, (0, 5, 8, 3, 0, 8), spare=0)
    lengths = torch.tensor([-7, 5, huge, 3, -huge, 9], dtype=dtype, device=DEVICE)
    assert_state(decode(layer, seq_lens=lengths), layer.answer())


def test_slots_address_the_right_token_at_any_strides():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.choice([1, 1, 2, 3, 8]) for _ in range(chance.choice([2, 3]))]
        strides, span = [0] * len(shape), 4
        for axis in chance.sample(range(len(shape)), len(shape)):
            strides[axis] = (span + chance.choice([0, 0, 1, 4, 6])) * (chance.random() > 0.1)
            span = max(span, strides[axis] * shape[axis])
        # The storage ends with the last token, so a view that reached further would raise.
        size = 5 + 4 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        pages = torch.arange(size).as_strided((*shape, 4), (*strides, 1), 5)
        page_size, page_stride, token_stride = paging_of(pages)
        slots = torch.arange(shape[0])[:, None] * page_stride
        slots = slots + torch.arange(page_size) * token_stride
        assert torch.equal(as_slots(pages)[slots].view(pages.shape), pages), (shape, strides)


@pytest.mark.full
def test_the_default_scale_goes_by_the_key_dim():
    layer = paged(DenseSpec(4, 2, 192, 128))
    state = gqa_decode(layer.q, *layer.caches, **layer.table, **FEW_CTAS, return_lse=True)
    assert_state(state, layer.answer(192**-0.5))


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("tensors", ["k_scale", "v_scale", "k_scale v_scale"])
def test_scales_may_be_tensors(tensors):
    layer, scales = paged(cache=E4M3), {"k_scale": 0.5, "v_scale": 3.0}
    for name, shape in zip(tensors.split(), [(), (1,)], strict=False):
        scales[name] = torch.full(shape, scales[name], device=DEVICE)
    assert_state(decode(layer, **scales), layer.answer(SCALE * 0.5, v_scale=3.0))


@pytest.mark.full
def test_mlas_tensor_scale_is_on_keys_and_values():
    layer, scale = paged(MLA, cache=E4M3), torch.tensor([0.5], device=DEVICE)
    assert_state(decode(layer, kv_scale=scale), layer.answer(SCALE * 0.5, v_scale=0.5))


@pytest.mark.full(sample=2)
@each_spec(MLA, *on_gpu(DEEPSEEK))
@pytest.mark.parametrize("form", ["4-D", "3-D", "slots"])
@pytest.mark.parametrize("apart", ["", "q", "cache", "q cache"])
def test_mlas_rope_columns_may_be_apart(spec, form, apart):
    layer, options = paged(spec), {"v_dim": None} if apart else {}
    wanted = layer.answer()
    cache = {"4-D": layer.k, "3-D": layer.k[:, :, 0], "slots": layer.slots[0]}[form]
    if "q" in apart:
        layer.q, options["q_rope"] = (t.contiguous() for t in layer.q.split(spec.v_dim, -1))
    if "cache" in apart:
        cache, options["rope_cache"] = (t.contiguous() for t in cache.split(spec.v_dim, -1))
    if form == "slots":
        options |= dict(zip(("kv_indptr", "kv_indices"), layer.lists, strict=True))
        options |= {"block_table": None, "seq_lens": None}
    assert_state(decode(layer, cache, **options), wanted)
