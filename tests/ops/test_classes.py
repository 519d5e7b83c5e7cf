"""Plan, prepare and run, as a user who follows docs/python.md calls them."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill import (
    DenseDecoder,
    IndexerScorer,
    IndexerSpec,
    SparseDecoder,
    SparseSpec,
    gqa_decode,
    indexer_logits,
    mla_decode,
    sparse_decode,
)
from sglang_wavefill.ops.common.selftest import TOLERANCE
from sglang_wavefill.ops.dense import selftest as dense_selftest
from sglang_wavefill.ops.sparse import selftest as sparse_selftest
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, assert_matches, ints

from .calls import (
    GQA,
    MLA,
    QUICKLY,
    SCALE,
    assert_logits,
    assert_same_bits,
    assert_state,
    attention,
    indexer_arguments,
    listed,
    paged,
    unpack,
    use_few_sms,
)


def prepare(decoder, layer):
    plan = decoder.plan(len(layer.seq_lens), layer.spec)
    return decoder.prepare(plan, **layer.table, cache=layer.k)


def run(decoder, meta, layer, return_lse=True):
    caches = [layer.caches] if isinstance(decoder, SparseDecoder) else layer.caches
    return decoder.run(meta, layer.q, *caches, sm_scale=SCALE, return_lse=return_lse)


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("spec", [GQA, MLA], ids=str)
def test_dense_layers_share_a_step_and_steps_share_a_plan(spec):
    decoder = DenseDecoder(spec, DEVICE, **QUICKLY)
    plan = decoder.plan(3)
    assert str(spec) in plan.summary() and plan.explain()
    # The steps' tensors are alike, so the second takes the path that skips the checks.
    for lengths in ((21, 0, 5), (6, 22, 0)):
        layers = [paged(spec, lengths, seed=seed) for seed in range(2)]
        meta = decoder.prepare(plan, **layers[0].table, cache=layers[0].k)
        for layer in layers:
            assert_state(run(decoder, meta, layer), layer.answer())


@pytest.mark.full
def test_dense_specs_alternate_in_one_workspace():
    specs = [GQA, replace(GQA, window=6), replace(MLA, tokens=2)]
    decoder, layers = DenseDecoder(specs, DEVICE, **QUICKLY), [paged(spec) for spec in specs]
    steps = [(prepare(decoder, layer), layer) for layer in layers]
    for meta, layer in steps * 2:
        assert_state(run(decoder, meta, layer), layer.answer())


@pytest.mark.full
def test_a_later_step_may_have_other_pages():
    decoder, layer = DenseDecoder(GQA, DEVICE, **QUICKLY), paged()
    k, v = torch.stack(layer.caches, 1).unbind(1)
    for each in (layer, replace(layer, k=k, v=v), paged(page_size=5), paged(lengths=[9])):
        assert_state(run(decoder, prepare(decoder, each), each), each.answer())


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(
    "spec", [replace(GQA, window=6), replace(GQA, window=6, tokens=3), replace(MLA, window=6)],
    ids=str,
)  # fmt: skip
def test_the_specs_window_masks_lists_that_are_longer(spec):
    decoder, layer = DenseDecoder(spec, DEVICE, **QUICKLY), paged(spec)
    meta = decoder.prepare(decoder.plan(3), *layer.lists)
    state = decoder.run(meta, layer.q, *layer.slots, sm_scale=SCALE, return_lse=True)
    assert_state(state, layer.answer())


@pytest.mark.full
def test_a_later_steps_lists_may_be_unaligned():
    decoder, layer = DenseDecoder(GQA, DEVICE, **QUICKLY), paged()
    indptr, indices = layer.lists
    for each in (indices, torch.cat([ints([0]), indices])[1:]):
        meta = decoder.prepare(decoder.plan(3), indptr, each)
        state = decoder.run(meta, layer.q, *layer.slots, sm_scale=SCALE, return_lse=True)
        assert_state(state, layer.answer())


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("layout", ["v4", "dsa", "dsa_bf16"])
def test_sparse_layers_share_a_step_and_steps_share_a_plan(layout):
    decoder = SparseDecoder(listed(layout).spec, DEVICE, **QUICKLY)
    plan = decoder.plan(2)
    assert plan.summary() and plan.explain()
    for lengths in ((40, 0), (1, 33)):
        layers = [listed(layout, lengths, seed=seed) for seed in range(2)]
        meta = decoder.prepare(plan, layers[0].caches)
        for layer in layers:
            assert_state(run(decoder, meta, layer), layer.answer())


@pytest.mark.full
def test_sparse_specs_alternate_in_one_workspace():
    alone, extra = listed(), listed(lengths=(3, 0, 100), page_size=2, seed=1, width=128)
    specs, caches = [alone.spec, SparseSpec(4, 64, 128, 4)], alone.caches + extra.caches
    decoder = SparseDecoder(specs, DEVICE, selftest=False)
    first = decoder.prepare(decoder.plan(3, specs[0]), alone.caches)
    second = decoder.prepare(decoder.plan(3, specs[1]), caches)
    pools = [(unpack(c.pages, c.page_size, "v4")[:, None], c) for c in caches]
    keys = [
        torch.cat([pool[c.indices[row, : c.lengths[row]].cpu()] for pool, c in pools])
        for row in range(3)
    ]
    for _ in range(2):
        assert_state(run(decoder, first, alone), alone.answer())
        state = run(decoder, second, replace(alone, caches=caches))
        assert_state(state, attention(alone.q, keys, keys, SCALE))


@pytest.mark.full
def test_lists_that_are_wider_than_the_spec_are_read_whole():
    layer = listed(lengths=(200, 3), width=256)
    decoder = SparseDecoder(SparseSpec(4, 64), DEVICE, selftest=False)
    assert_state(
        run(decoder, decoder.prepare(decoder.plan(2), layer.caches), layer), layer.answer()
    )


@pytest.mark.full
def test_a_scorer_serves_layers_and_specs_with_the_functions_bits(monkeypatch):
    use_few_sms(monkeypatch)
    scorer = IndexerScorer([IndexerSpec(4), IndexerSpec(8)], DEVICE, selftest=False)
    for heads, seed in ((4, 0), (4, 1), (8, 0)):
        given = indexer_arguments(heads=heads, seed=seed)
        plan = scorer.plan(2, IndexerSpec(heads))
        meta = scorer.prepare(plan, given["lengths"], given["page_table"])
        logits = scorer.run(meta, given["q"], given["pages"], given["weights"])
        assert_logits(logits, **given)
    assert plan.summary() and plan.explain()
    assert_same_bits(logits, indexer_logits(**given))


@pytest.mark.full
@pytest.mark.parametrize("spec", [GQA, MLA], ids=str)
def test_a_dense_decoder_gives_the_functions_bits(spec):
    decoder, layer = DenseDecoder(spec, DEVICE, selftest=False), paged(spec, [300])
    function, options = (mla_decode, {"v_dim": 64}) if spec.mla else (gqa_decode, {})
    options |= {"sm_scale": SCALE, "return_lse": True, **layer.table}
    wanted = function(layer.q, *layer.caches, **options)
    assert_same_bits(run(decoder, prepare(decoder, layer), layer), wanted)


@pytest.mark.full
def test_a_sparse_decoder_gives_the_functions_bits_when_neither_splits():
    layer = listed()
    decoder = SparseDecoder(layer.spec, DEVICE, selftest=False, overrides=Overrides(nsplit=1))
    wanted = sparse_decode(layer.q, layer.caches, sm_scale=SCALE, nsplit=1, return_lse=True)
    assert_same_bits(run(decoder, decoder.prepare(decoder.plan(3), layer.caches), layer), wanted)


def first_step(family, **options):
    """Return a decoder that has prepared a step but run nothing, its metadata and the layer."""
    if family == "dense":
        decoder, layer = DenseDecoder(GQA, DEVICE, **QUICKLY | options), paged()
        return decoder, prepare(decoder, layer), layer
    layer = listed()
    decoder = SparseDecoder(layer.spec, DEVICE, **QUICKLY | options)
    decoder.configs = decoder.configs[:1]  # Each costs seconds to check.
    return decoder, decoder.prepare(decoder.plan(3), layer.caches), layer


each_family = pytest.mark.parametrize("family", ["dense", "sparse"])


@pytest.mark.full
@each_family
def test_the_first_run_of_a_kind_checks_it_and_catches_a_wrong_lse(family, monkeypatch):
    module = dense_selftest if family == "dense" else sparse_selftest
    launch, launches = getattr(module, f"launch_{family}"), []

    def in_base_two(*arguments, lse=None):
        launches.append(launch(*arguments, lse=lse))
        if lse is not None:
            lse *= 1.4427
        return launches[-1]

    monkeypatch.setattr(module, f"launch_{family}", in_base_two)
    decoder, meta, layer = first_step(family, selftest=True)
    assert not launches
    assert_matches(run(decoder, meta, layer, return_lse=False).cpu(), layer.answer()[0])
    assert 0 < decoder.checked_error <= TOLERANCE
    for _ in range(2):  # A failure must not pass for a check.
        with pytest.raises(RuntimeError, match="log-sum-exp is wrong"):
            run(decoder, meta, layer)
    launches.clear()
    run(decoder, meta, layer, return_lse=False)
    assert not launches


@each_family
def test_the_self_test_can_be_turned_off(family, monkeypatch):
    decoder, meta, layer = first_step(family, selftest=False)
    monkeypatch.setattr(decoder, "_measure_error", None)
    assert_state(run(decoder, meta, layer), layer.answer())
    assert decoder.checked_error == 0
