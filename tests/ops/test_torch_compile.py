"""The public calls under `torch.compile(fullgraph=True)`, which must give eager code's bits."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch

import sglang_wavefill
from sglang_wavefill import (
    DenseDecoder,
    IndexerScorer,
    IndexerSpec,
    SparseCache,
    SparseDecoder,
    gqa_decode,
    indexer_logits,
    merge_states,
    mla_decode,
    pack_pages,
    sparse_decode,
)
from tests.helpers import DEVICE, run_python

from .calls import (
    FEW_CTAS,
    GQA,
    MLA,
    QUICKLY,
    SCALE,
    assert_same_bits,
    assert_state,
    indexer_arguments,
    listed,
    normal,
    paged,
    use_few_sms,
)

pytestmark = pytest.mark.full
OPTIONS = {"sm_scale": SCALE, "return_lse": True}


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


class Compiled:
    """A compiled function that records which of our operators each of its graphs holds."""

    def __init__(self, function, backend="aot_eager", **options):
        def record(graph, inputs):
            targets = [str(node.target).split(".") for node in graph.graph.nodes]
            self.graphs.append([name[1] for name in targets if name[0] == "sglang_wavefill"])
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        self.graphs, self._eager = [], function
        self._compiled = torch.compile(function, backend=record, fullgraph=True, **options)

    def __call__(self, *arguments, **options):
        return self._compiled(*arguments, **options)

    def check(self, *arguments, **options):
        assert_same_bits(self(*arguments, **options), self._eager(*arguments, **options))


def dense_step(decoder, plan, layer):
    meta = decoder.prepare(
        plan, block_table=layer.block_table, seq_lens=layer.seq_lens, cache=layer.k
    )
    return decoder.run(meta, layer.q, *layer.caches, **OPTIONS)


def sparse_step(decoder, plan, layer):
    return decoder.run(decoder.prepare(plan, layer.caches), layer.q, layer.caches, **OPTIONS)


def indexer_step(scorer, plan, q, pages, weights, lengths, page_table):
    return scorer.run(scorer.prepare(plan, lengths, page_table), q, pages, weights)


def gqa_call(layer, **options):
    return gqa_decode(layer.q, layer.k, layer.v, **layer.table, **OPTIONS, **FEW_CTAS, **options)


def mla_call(layer):
    q, q_rope = layer.q.split(64, 2)
    return mla_decode(q, layer.k[:, :, 0], q_rope=q_rope, **layer.table, **OPTIONS, **FEW_CTAS)


def sparse_call(layer, **options):
    return sparse_decode(layer.q, layer.caches, **OPTIONS, **FEW_CTAS, **options)


def merge_call(out_a, out_b):
    return merge_states(out_a, out_a[..., 0].float(), out_b, out_b[..., 1].float())


def way_in(name):
    """Return a function, its operators, and what gives its arguments for so many requests."""
    dense, sparse = (
        DenseDecoder(GQA, DEVICE, **QUICKLY),
        SparseDecoder(listed().spec, DEVICE, **QUICKLY),
    )
    scorer = IndexerScorer(IndexerSpec(4), DEVICE, selftest=False)
    return {
        "gqa_decode": (gqa_call, ["dense_decode"], lambda n: [paged(GQA, [9] * n)]),
        "mla_decode": (mla_call, ["dense_decode"], lambda n: [paged(MLA, [9] * n)]),
        "sparse_decode": (sparse_call, ["sparse_decode"], lambda n: [listed("dsa", [9] * n)]),
        "indexer_logits": (
            indexer_logits, ["indexer_logits"], lambda n: indexer_arguments(n).values(),
        ),
        "merge_states": (merge_call, ["merge_states"], lambda n: normal(2, n, 4, 64).unbind()),
        "pack_pages": (pack_pages, ["pack_pages"], lambda n: [normal(7 * n, 512), 4]),
        # The spec is copied, or torch would guard on whether a cached plan holds the same object.
        "DenseDecoder": (
            dense_step, ["dense_prepare_pages", "dense_run"],
            lambda n: [dense, dense.plan(n), paged(replace(GQA), [9] * n)],
        ),
        "SparseDecoder": (
            sparse_step, ["sparse_prepare", "sparse_run"],
            lambda n: [sparse, sparse.plan(n), listed("v4", [9] * n)],
        ),
        "IndexerScorer": (
            indexer_step, ["indexer_run"],
            lambda n: [scorer, scorer.plan(n), *indexer_arguments(n).values()],
        ),
    }[name]  # fmt: skip


CALLS = [name for name in sglang_wavefill.__all__ if not name.endswith(("Spec", "Cache", "waves"))]


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, True) for name in CALLS), ("gqa_decode", None), ("SparseDecoder", None)],
)
def test_one_graph_serves_every_batch_size(name, dynamic, monkeypatch):
    use_few_sms(monkeypatch)
    function, operators, arguments_for = way_in(name)
    compiled = Compiled(function, dynamic=dynamic)
    # Torch takes sizes that are equal at first to stay so, and 7 is no other size here.
    compiled.check(*arguments_for(7))
    if not dynamic:  # By default torch makes a size symbolic only once it has seen it change.
        compiled(*arguments_for(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.check(*arguments_for(3))
    assert compiled.graphs[-1] == operators


@pytest.mark.parametrize("family", ["dense", "sparse"])
def test_out_is_filled_and_sinks_may_be_a_parameter(family):
    call, layer = (gqa_call, paged()) if family == "dense" else (sparse_call, listed())
    sinks, around = torch.nn.Parameter(normal(4)), layer.q.new_zeros(3, 8, layer.q.shape[2])
    out, lse = Compiled(call)(layer, sinks=sinks, out=around[:, :4])
    assert_state((around[:, :4], lse), layer.answer(sinks=sinks))
    assert out.data_ptr() == around.data_ptr() and not around[:, 4:].any()


def test_scales_change_between_calls():
    layer, scale, compiled = paged(), torch.ones(1, device=DEVICE), Compiled(gqa_call)
    with torch.inference_mode():
        for value in (0.5, 2.0, 0.25):
            compiled.check(layer, k_scale=scale.fill_(value), v_scale=3.0)
        assert len(compiled.graphs) == 1
        for value in (0.5, 2.0):
            compiled.check(layer, k_scale=scale, v_scale=value)


def test_slot_lists_and_a_lone_result():
    def step(q, k, v, kv_indptr, kv_indices):
        meta = decoder.prepare(plan, kv_indptr, kv_indices)
        by_function = gqa_decode(q, k, v, kv_indptr, kv_indices, window=6, **FEW_CTAS)
        return decoder.run(meta, q, k, v), by_function

    decoder = DenseDecoder(replace(GQA, window=6), DEVICE, **QUICKLY)
    plan, layer, compiled = decoder.plan(3), paged(), Compiled(step)
    compiled.check(layer.q, *layer.slots, *layer.lists)
    assert compiled.graphs == [["dense_prepare_lists", "dense_decode", "dense_run"]]


@pytest.mark.parametrize("family", ["dense", "sparse"])
def test_prepare_and_run_may_be_compiled_apart(family):
    if family == "dense":
        layer, decoder = paged(), DenseDecoder(GQA, DEVICE, **QUICKLY)
        prepare, caches = partial(decoder.prepare, **layer.table, cache=layer.k), layer.caches
    else:
        layer = listed(lengths=(200, 0, 5), width=256)
        decoder = SparseDecoder(layer.spec, DEVICE, selftest=False)
        prepare, caches = partial(decoder.prepare, caches=layer.caches), [layer.caches]
    plan, wanted = decoder.plan(3), layer.answer()
    assert_state(decoder.run(Compiled(prepare)(plan), layer.q, *caches, **OPTIONS), wanted)
    out, lse = torch.zeros_like(layer.q), torch.zeros(3, 4, device=DEVICE)
    Compiled(decoder.run)(prepare(plan), layer.q, *caches, sm_scale=SCALE, out=out, lse=lse)
    assert_state((out, lse), wanted)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_cache_that_the_graph_has_just_written_is_read(backend):
    def step(q, pool, new, block_table, seq_lens):
        k, v = pool[:, 0].transpose(1, 2), pool[:, 1].transpose(1, 2)
        meta = decoder.prepare(plan, block_table=block_table, seq_lens=seq_lens, cache=k)
        pool[block_table[0, :1].long()] = new
        table = {"block_table": block_table, "seq_lens": seq_lens}
        return decoder.run(meta, q, k, v, **OPTIONS), gqa_decode(
            q, k, v, **table, **OPTIONS, **FEW_CTAS
        )

    layer, decoder = paged(), DenseDecoder(GQA, DEVICE, **QUICKLY)
    whole, plan = torch.stack(layer.caches, 1).transpose(2, 3).contiguous(), decoder.plan(3)
    pool, page = whole.clone(), layer.block_table[0, :1].long()
    pool[page] = torch.nan
    for state in Compiled(step, backend)(layer.q, pool, whole[page], **layer.table):
        assert_state(state, layer.answer())
    assert_same_bits(pool[page], whole[page])


def test_a_layer_writes_the_cache_that_was_prepared_outside_the_graph():
    def run(meta, q, k, v, page, new):
        k[page] = new
        return decoder.run(meta, q, k, v, **OPTIONS)

    layer, decoder = paged(), DenseDecoder(GQA, DEVICE, **QUICKLY)
    pool, page, compiled = (
        torch.stack(layer.caches, 1),
        layer.block_table[0, :1].long(),
        Compiled(run),
    )
    meta = decoder.prepare(decoder.plan(3), **layer.table, cache=pool[:, 0])
    for each in (pool, pool.clone()):
        each[page, 0] = torch.nan
        state = compiled(meta, layer.q, each[:, 0], each[:, 1], page, layer.k[page])
        assert_state(state, layer.answer())


def test_inductor_packs_pages_and_then_decodes_them():
    def step(q, keys, indices, lengths):
        cache = SparseCache(pack_pages(keys * 2, 4), 4, indices, lengths)
        state = sparse_decode(q, [cache], **OPTIONS, **FEW_CTAS)
        return merge_states(*state, *state)

    layer, compiled = listed(), Compiled(step, "inductor")
    compiled.check(layer.q, normal(70, 512), layer.caches[0].indices, layer.caches[0].lengths)
    assert compiled.graphs == [["pack_pages", "sparse_decode", "merge_states"]]


def test_decoders_of_different_specs_share_a_compiled_function():
    specs, compiled = [GQA, replace(GQA, heads=8, window=6), MLA], Compiled(dense_step)
    decoders = [DenseDecoder(spec, DEVICE, **QUICKLY) for spec in specs]
    for spec, decoder in [*zip(specs, decoders, strict=True)] * 2:
        layer = paged(spec)
        assert_state(compiled(decoder, decoder.plan(3), layer), layer.answer())


def test_a_decoder_for_each_layer_does_not_recompile_for_each():
    layer, compiled = paged(lengths=[5]), Compiled(dense_step)
    decoders = [DenseDecoder(GQA, DEVICE, **QUICKLY) for _ in range(5)]
    for decoder in decoders:
        assert_state(compiled(decoder, decoder.plan(1), layer), layer.answer())
    assert len(compiled.graphs) <= 3


def test_a_copy_outlives_its_decoder_and_checks_itself_in_compiled_code():
    layer, decoder = paged(), deepcopy(DenseDecoder(GQA, DEVICE, **QUICKLY | {"selftest": True}))
    assert_state(Compiled(dense_step)(decoder, decoder.plan(3), layer), layer.answer())
    assert decoder.checked_error > 0


FIRST_LOOKUP = f"""
import torch
import sglang_wavefill

@torch.compile(backend="aot_eager", fullgraph=True)
def decode(q, cache, kv_indptr, kv_indices):
    return sglang_wavefill.gqa_decode(q, cache, cache, kv_indptr, kv_indices, nsplit=1)

q, cache = torch.ones(2, 1, 1, 64, dtype=torch.bfloat16, device="{DEVICE}")
kv_indptr = torch.tensor([0, 1], device=q.device)
print(decode(q, cache, kv_indptr, kv_indptr[:1]).sum().item())
"""


def test_a_function_may_first_be_looked_up_while_compiling():
    done = run_python("-c", FIRST_LOOKUP)
    assert done.stdout == "64.0\n", done.stderr
