"""Steps that both decode and prefill: the decodes are ours if they read enough."""

import pytest
import torch

from sglang_wavefill.engines.vllm.backends import dense_steps
from sglang_wavefill.ops.dense import decoder
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine
from .test_dense_verify import TOKENS, speculating

LENGTHS = [130, 66, 21, 40]
GQA_BYTES = sum(LENGTHS[:2]) * dense.KV_HEADS * 2 * dense.DIM * 2


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    return engine.spy(monkeypatch, decoder, "launch_dense")


def reference_of(layer, batch, q, queries):
    """Each request is taken alone, as a chain of its own length."""
    rows = []
    for request, own in enumerate(q.unflatten(1, (dense.HEADS, -1)).split(queries)):
        tables = {name: table[request:] for name, table in batch.tables.items()}
        alone = batch._replace(lengths=[batch.lengths[request]], tables=tables)
        rows.append(dense.gqa_reference(layer, alone, own, len(own)))
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("tokens", "least", "taken"),
    [(1, GQA_BYTES, True), (1, GQA_BYTES + 1, False), (TOKENS, GQA_BYTES, True)],
)
def test_gqa_gives_stock_only_the_rest(tmp_path, monkeypatch, launches, tokens, least, taken):
    monkeypatch.setattr(dense_steps, "MIN_MIXED_BYTES", least)
    flags = *dense.EXACT_STOCK, *(speculating() if tokens > 1 else ())
    server = dense.fill_caches(dense.gqa_server(tmp_path, *flags, layers=[{}]))
    queries, layer = [tokens, tokens, 9, tokens], server.layers[0]
    calls = engine.spy(monkeypatch, type(layer.impl).__bases__[1], "forward")
    batch, inputs = server.batch(LENGTHS, queries), dense.gqa_inputs(server, sum(queries))
    with server.running(batch):
        out = layer(*inputs)
    reference = reference_of(layer, batch, inputs[0], queries)
    assert_matches(out.view_as(reference), reference)
    assert [len(launch[1]) for launch in launches] == [2 * tokens] * taken
    assert [len(call[2]) for call in calls] == [sum(queries[2 * taken :])]


def test_a_step_with_an_image_stays_whole(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(dense_steps, "MIN_MIXED_BYTES", 0)
    server = dense.fill_caches(dense.gqa_server(tmp_path, *dense.EXACT_STOCK, layers=[{}]))
    for ranges, count in ([(14, 18)], 0), ([], 1):
        with server.running(server.batch([30, 21], [1, 9], mm_req_doc_ranges={1: ranges})):
            server.layers[0](*dense.gqa_inputs(server, 10))
        assert len(launches) == count


def test_mla_takes_the_rows_that_vllm_sets_apart(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(dense_steps, "MIN_MIXED_BYTES", 0)
    server = dense.fill_caches(dense.mla_server(tmp_path, *dense.within("TRITON_MLA")))
    layer, batch = server.layers[0], server.batch([130, 66, 9], [1, 1, 9])
    prefills = engine.spy(monkeypatch, layer.impl, "forward_mha", result=None)
    decodes = engine.spy(monkeypatch, layer.impl, "forward_mqa")
    q = dense.normal(server, 11, dense.MLA_HEADS, dense.NOPE + dense.ROPE)
    new = dense.normal(server, 11, dense.RANK), dense.normal(server, 11, 1, dense.ROPE)
    with server.running(batch):
        layer(q, *new, output_shape=(11, dense.MLA_HEADS * dense.NOPE))
    reference = dense.mla_reference(layer, batch._replace(lengths=[130, 66]), decodes[0][0])
    assert_matches(launches[0][1], reference)
    assert len(prefills[0][0]) == 9
