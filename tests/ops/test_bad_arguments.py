"""A bad argument to a class, or to a function's newer keywords, is named before it is read."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sglang_wavefill import (
    DenseDecoder,
    DenseSpec,
    IndexerScorer,
    IndexerSpec,
    SparseDecoder,
    SparseSpec,
    gqa_decode,
    merge_states,
    mla_decode,
    pack_pages,
    sparse_decode,
)
from sglang_wavefill.ops.common.dispatch import Launcher
from tests.helpers import DEVICE

from .calls import GQA, MLA, QUICKLY, SCALE, indexer_arguments, listed, normal, paged


@contextmanager
def refused(name):
    named = pytest.raises(ValueError, match=rf"(?<!\w){re.escape(name)}(?!\w)")
    with launching_nothing() as launch, named:
        yield
    launch.assert_not_called()


@contextmanager
def launching_nothing():
    """A good call's checks are all that these tests need of it. Yields the layer's launch."""
    with (
        mock.patch.object(Launcher, "__call__"),
        mock.patch("sglang_wavefill.ops.sparse.decoder.launch_balance"),
        mock.patch("sglang_wavefill.ops.dense.decoder.launch_dense") as launch,
        mock.patch("sglang_wavefill.ops.sparse.decoder.launch_sparse", launch),
        mock.patch("sglang_wavefill.ops.indexer.scorer.launch_indexer", launch),
    ):
        yield launch


def spoiled(tensor, sets_the_device):
    """Yield what no argument of this shape and dtype may be replaced by."""
    yield from (tensor.tolist(), tensor.double())
    if not sets_the_device:
        yield tensor.to("meta")
    if tensor.numel() > 1:
        yield from (tensor[None, None], torch.stack([tensor, tensor], -1)[..., 0])


def assert_refuses(call, good, **bad):
    """Spoil each tensor in turn, and try each listed value, all just after a good call."""
    for position, name in enumerate(good | bad):
        tensor = good.get(name)
        for value in [
            *(spoiled(tensor, position == 0) if torch.is_tensor(tensor) else ()),
            *bad.get(name, ()),
        ]:
            with launching_nothing():
                call(**good)
            with refused(name):
                call(**good | {name: value})


def floats(*shape):
    return torch.ones(shape, device=DEVICE)


def heads_first(cache):
    return cache.transpose(1, 2).contiguous().transpose(1, 2)


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 4)[4:].view(tensor.shape)


NOT_NUMBERS = ["1", float("nan"), floats(2)]


def test_gqa_decode():
    layer = paged()
    good = {"q": layer.q, "k_cache": layer.k, "v_cache": layer.v, **layer.table}
    assert_refuses(
        gqa_decode, good | {"k_scale": floats(1), "v_scale": floats(1), "out": layer.q.clone()},
        k_cache=[layer.slots[0]], v_cache=[layer.v[1:], heads_first(layer.v), None],
        block_table=[None, layer.block_table[1:]], seq_lens=[None, layer.seq_lens[1:]],
        kv_indptr=[layer.lists[0]], out=[layer.q[1:]], sinks=[floats(3)],
        k_scale=[None, *NOT_NUMBERS], v_scale=[None, *NOT_NUMBERS], sm_scale=NOT_NUMBERS,
        logit_cap=[-1, None, *NOT_NUMBERS], window=[-1, (5, 0)], draft_tokens=[0, 2],
    )  # fmt: skip
    with refused("block_table"):
        gqa_decode(layer.q, *layer.caches)


def test_mla_decode():
    layer = paged(MLA)
    (q, q_rope), (cache, rope) = layer.q.split(64, 2), layer.k.split(64, 3)
    good = {"q": q, "q_rope": q_rope, "kv_cache": cache, "rope_cache": rope, **layer.table}
    assert_refuses(
        mla_decode, good | {"sm_scale": SCALE, "kv_scale": floats(1)},
        q_rope=[q_rope[1:]], kv_cache=[layer.k, cache.expand(-1, -1, 2, -1)],
        rope_cache=[rope[1:], rope[..., :16], rope[:, :, 0]],
        v_dim=[0, 48, 64.0], sm_scale=[None, *NOT_NUMBERS], kv_scale=[None, *NOT_NUMBERS],
    )  # fmt: skip
    with refused("v_dim"):
        mla_decode(q, layer.k, q_rope=q_rope, v_dim=48, sm_scale=SCALE, **layer.table)


def test_sparse_decodes_rope_columns():
    layer = listed("dsa")
    q, q_rope = layer.q.split(512, 2)
    good = {"q": q, "caches": layer.caches, "q_rope": q_rope, "sm_scale": SCALE, "nsplit": 1}
    assert_refuses(sparse_decode, good, q=[layer.q], q_rope=[q_rope[1:], q_rope[..., :32]])
    with refused("q_rope"):
        sparse_decode(**good | {"caches": listed().caches})


def test_pack_pages():
    assert_refuses(
        pack_pages, {"keys": normal(5, 512), "page_size": 4},
        keys=[normal(5, 576)], page_size=[0, 4.0, None], layout=["v3", None, ["v4"]],
    )  # fmt: skip


@pytest.mark.parametrize("name", ["out_a", "lse_a", "out_b", "lse_b"])
def test_merge_states(name):
    good = {"out_a": normal(2, 4, 16), "lse_a": floats(2, 4)}
    good |= {"out_b": good["out_a"], "lse_b": good["lse_a"]}
    for value in (None, good[name].double(), good[name][0]):
        with refused(name):
            merge_states(**good | {name: value})


SPECS = {DenseDecoder: GQA, SparseDecoder: SparseSpec(4, 64), IndexerScorer: IndexerSpec(4)}


@pytest.mark.parametrize("kind", SPECS)
def test_the_constructor_and_plan(kind):
    spec, foreign = SPECS[kind], GQA if kind is IndexerScorer else IndexerSpec(4)
    specs = [None, [], foreign, [spec, 4], replace(spec, heads=4.0)]
    assert_refuses(kind, {"spec": spec, "device": DEVICE}, spec=specs, device=["gpu", 1.5])
    plan, batches = kind(spec, DEVICE).plan, [0, -1, 2.0, None, 1 << 40]
    assert_refuses(plan, {"batch": 2}, batch=batches, spec=[foreign, [spec], 0])
    other = replace(spec, window=128) if kind is SparseDecoder else replace(spec, tokens=2)
    with refused("spec"):
        kind([spec, other], DEVICE).plan(2)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (DenseDecoder, "window", -1),
        (SparseDecoder, "heads", 129),
        (SparseDecoder, "capacity", -1),
        (SparseDecoder, "ratio", 3),
        (SparseDecoder, "layout", "v3"),
        (SparseDecoder, "layout", ["v4"]),
    ],
)
def test_a_specs_field(kind, name, value):
    with refused(f"spec.{name}"):
        kind(replace(SPECS[kind], **{name: value}), DEVICE)


def test_mla_has_one_kv_head():
    with refused("spec.kv_heads"):
        DenseDecoder(DenseSpec(4, 2, 576, 512, mla=True), DEVICE)


def test_dense_prepare():
    layer, decoder = paged(), DenseDecoder(GQA, DEVICE, **QUICKLY)
    plan, (indptr, indices) = decoder.plan(3), layer.lists
    foreign = DenseDecoder(replace(GQA, heads=8), DEVICE).plan(3)
    assert_refuses(
        decoder.prepare, {"plan": plan, "cache": layer.k, **layer.table},
        plan=[None, 3, foreign], cache=[None, layer.slots[0], layer.k.transpose(1, 2)],
        block_table=[layer.block_table[1:]], seq_lens=[layer.seq_lens[1:]], kv_indices=[indices],
    )  # fmt: skip
    assert_refuses(
        decoder.prepare, {"plan": plan, "kv_indptr": indptr, "kv_indices": indices},
        kv_indptr=[None, indptr[1:]], kv_indices=[None],
    )  # fmt: skip


def test_dense_run():
    layer, decoder = paged(), DenseDecoder(GQA, DEVICE, **QUICKLY)
    other = DenseDecoder(replace(GQA, window=6), DEVICE)
    with launching_nothing():
        meta, foreign = (
            d.prepare(d.plan(3), **layer.table, cache=layer.k) for d in (decoder, other)
        )
    good = {"meta": meta, "q": layer.q, "k_cache": layer.k, "v_cache": layer.v}
    good |= {"sinks": floats(4), "k_scale": floats(1), "out": layer.q.clone(), "lse": floats(3, 4)}
    assert_refuses(
        decoder.run, good,
        meta=[None, meta.plan, foreign], q=[layer.q[1:], layer.q[:, :2], unaligned(layer.q)],
        k_cache=[None, layer.k[:, :2], heads_first(layer.k), layer.k.half(), unaligned(layer.k)],
        v_cache=[None, layer.v[1:], heads_first(layer.v), unaligned(layer.v)],
        q_rope=[layer.q], rope_cache=[layer.k], sinks=[floats(3)],
        out=[layer.q[:1].expand(3, -1, -1), unaligned(layer.q)],
        lse=[floats(3, 8)[:, :4], floats(4, 3)], logit_cap=[-1, floats(1)],
        sm_scale=NOT_NUMBERS, k_scale=NOT_NUMBERS, v_scale=NOT_NUMBERS,
    )  # fmt: skip


def test_mla_run():
    layer, decoder = paged(MLA), DenseDecoder(MLA, DEVICE, **QUICKLY)
    with launching_nothing():
        meta = decoder.prepare(decoder.plan(3), **layer.table, cache=layer.k)
    good = {"meta": meta, "q": layer.q, "k_cache": layer.k, "sm_scale": SCALE}
    assert_refuses(decoder.run, good, v_cache=[layer.k], sm_scale=[None])


def test_sparse_prepare_and_run():
    layer, dsa = listed(), listed("dsa")
    decoder, other = (SparseDecoder(each.spec, DEVICE, **QUICKLY) for each in (layer, dsa))
    (cache,), plan = layer.caches, decoder.plan(3)
    caches = [None, cache, [], [cache] * 3, [cache.pages], listed(lengths=[1]).caches]
    caches += [[replace(cache, lengths=cache.lengths.long())], [replace(cache, page_size=8)]]
    assert_refuses(
        decoder.prepare, {"plan": plan, "caches": layer.caches}, plan=[None, 3], caches=caches
    )

    good = {"meta": decoder.prepare(plan, layer.caches), "q": layer.q, "caches": layer.caches}
    good |= {"sm_scale": SCALE, "sinks": floats(4), "out": layer.q.clone(), "lse": floats(3, 4)}
    assert_refuses(
        decoder.run, good,
        meta=[None, plan, other.prepare(other.plan(3), dsa.caches)],
        q=[layer.q[1:], layer.q[:, :2], unaligned(layer.q)],
        caches=[*caches, [cache] * 2, listed(width=128).caches],
        sm_scale=[None, *NOT_NUMBERS], sinks=[floats(3)], q_rope=[layer.q[..., :64]],
        out=[unaligned(layer.q)], lse=[floats(3, 8)[:, :4]],
    )  # fmt: skip
    with refused("caches"):
        decoder.run(good["meta"], dsa.q, dsa.caches, sm_scale=SCALE)


def test_indexer_prepare_and_run():
    def step(plan, lengths, page_table, **layer):
        return scorer.run(scorer.prepare(plan, lengths, page_table), **layer)

    scorer, given = IndexerScorer(IndexerSpec(4), DEVICE, selftest=False), indexer_arguments()
    assert_refuses(
        step, {"plan": scorer.plan(2), "out": floats(2, 128)} | given,
        plan=[None], page_table=[given["page_table"][:1]], lengths=[given["lengths"][:1]],
        q=[unaligned(given["q"])], out=[floats(3, 128)],
    )  # fmt: skip
    with refused("meta"):
        scorer.run(None, given["q"], given["pages"], given["weights"])
