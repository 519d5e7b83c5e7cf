"""Llama 4 on FlashAttention 3, whose chunked layers must get just what they would without us."""

import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine
from .dense_engine import History, gqa_layer, make_runner, speculating, whole

# isort: split
from sglang import __version__

from sglang_wavefill.engines.sglang.backends.dense_build import build_dense
from sglang_wavefill.settings import load_settings
from tests.helpers import assert_matches

pytestmark = pytest.mark.usefixtures("no_dense_check")

CHUNK, LENGTHS = 32, (70, 5, 34)
LISTS = ("page_table", "cache_seqlens", "cu_seqlens_q")


def flash_attention(runner, kernel, patch):
    """The real backend, with `kernel` in place of FlashAttention's."""
    stock = dense_engine.stock_class("FlashAttentionBackend", patch)
    patch.setattr(sys.modules[stock.__module__], "flash_attn_with_kvcache", kernel, raising=False)
    backend = stock(runner)
    backend._get_scheduler_metadata, backend.flash_attn_with_kvcache = None, kernel
    return backend


def begin_step(backend, batch, graphed, tokens):
    """Returns a function that refills the graph's buffers, after the layers have been captured."""
    if not graphed:
        backend.init_forward_metadata(batch)
        return lambda: None
    backend.init_cuda_graph_state(4, 4 * tokens)
    ones = torch.ones(3).long()
    capture = replace(batch, seq_lens=ones, seq_lens_cpu=ones, seq_lens_sum=3)
    backend.init_forward_metadata_out_graph(capture, in_capture=True)
    backend.init_forward_metadata_in_graph(capture)
    return lambda: backend.init_forward_metadata_out_graph(batch)


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("tokens", [1, 4])
def test_chunked_layers_get_stocks_lists_and_full_ones_are_ours(tokens, graphed, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")
    full, chunked = layers = gqa_layer(0), gqa_layer(1, use_irope=True)
    runner = make_runner(layers)
    # Later releases reach the window pool through an allocator, which the kit's runner lacks.
    pool = dense_engine.window_pool() if __version__ == "0.5.17" else dense_engine.mha_pool()
    runner.token_to_kv_pool = runner.pool_for_us = pool
    runner.model_config.is_local_attention_model = True
    runner.attention_chunk_size = runner.sliding_window_size = CHUNK
    if tokens > 1:
        batch = whole(dense_engine.verify_batch(speculating(runner, tokens), LENGTHS, tokens))
    else:
        batch = whole(dense_engine.decode_batch(runner, LENGTHS))
    kernel = MagicMock(side_effect=lambda q, **_: q)
    stock, ours = (flash_attention(runner, kernel, monkeypatch) for _ in range(2))
    build_dense(ours, runner, load_settings())

    history, read = History(runner, full, LENGTHS, tokens), []
    for backend in (stock, ours):
        replay = begin_step(backend, batch, graphed, tokens)
        backend.forward(*history.inputs(), chunked, batch)
        replay()
        read.append([kernel.call_args.kwargs[name] for name in LISTS])
    assert all(map(torch.equal, *read))
    if tokens == 1:
        assert read[1][1].tolist()[:3] == [length % CHUNK for length in LENGTHS]

    assert_matches(ours.forward(*history.inputs(), full, batch), history.attention())
    assert kernel.call_count == 2
