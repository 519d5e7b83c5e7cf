"""DeepSeek-V4.1's attention, on the engine's own pool and metadata. It is there from 0.5.21."""

from dataclasses import replace

import pytest
import torch

from . import engine
from .sparse_engine import spy, step_of

# isort: split
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend

from sglang_wavefill import SparseCache
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang.backends.v4 import HOOK_METHOD
from sglang_wavefill.engines.sglang.flag import is_marked
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import Problem
from tests.helpers import assert_matches, ints

pytestmark = pytest.mark.usefixtures("stock_scores")

RATIOS, HEADS = [0, 2, 1], 4
# By compress ratio: the list's width, and the lengths of two requests and one of padding.
LISTS = {0: (128, [40, 9, 1]), 2: (512, [70, 4, 1]), 1: (512, [140, 9, 1])}
CONFIG = {
    "architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41",
    "text_config": engine.V4_CONFIG | {
        "model_type": "deepseek_v41_text", "num_hidden_layers": 3, "compress_ratios": RATIOS,
        "kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2],
    },
}  # fmt: skip


def filled(store, index, ratio):
    """A cache whose listed slots, on more than one page, hold keys that the engine quantised."""
    width, lengths = LISTS[ratio]
    listed = torch.randperm(400)[: lengths[0]]
    keys = torch.randn(len(listed), 512).bfloat16()
    store.set_key_buffer(index, listed, engine.kit.quant_to_nope_fp8_rope_bf16_pack_triton(keys))
    indices = torch.full((3, width), -1, dtype=torch.int32)
    indices[0, : lengths[0]], indices[1, : lengths[1]] = listed, listed[-lengths[1] :]
    return SparseCache(store.kv_buffer[index], store.page_size, indices, ints(lengths))


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    with engine.on_an_h100():
        args = engine.server_args(tmp_path, "--attention-backend", "wavefill", config=CONFIG)
    assert is_marked(args) and engine.resolved_field(args, "attention_backend") == "dsv4"
    backend = engine.build(engine.make_runner(args, HEADS, ratios=RATIOS))
    monkeypatch.setattr(DeepseekV4AttnBackend, HOOK_METHOD, None)  # Stock must not be what ran.
    return backend


def test_v41_attends_with_our_kernel_beside_a_stock_indexer(backend, monkeypatch):
    # c1 and c2 layers keep their schedules in one buffer, but their lengths differ.
    real, schedules = plan.cheapest_launch, spy(monkeypatch, decoder, "launch_balance")
    monkeypatch.setattr(
        plan, "cheapest_launch", lambda *a: replace(real(*a), split=SplitConfig(parts=3))
    )
    torch.manual_seed(0)
    pool = backend.token_to_kv_pool
    window = filled(pool.swa_kv_pool, 0, 0)
    for layer_id in (1, 2):
        pool.swa_kv_pool.kv_buffer[layer_id].copy_(window.pages)
    engine.set_metadata(backend, swa_page_indices=window.indices, swa_topk_lengths=window.lengths)
    caches = {0: (window,)}
    for layer_id, ratio in list(enumerate(RATIOS))[1:]:
        extra = filled(pool.layer_mapping[layer_id].compress_kv_pool, 0, ratio)
        backend.forward_metadata.core_attn_metadata.set_sparse_topk(
            ratio, page_indices=extra.indices, topk_lengths=extra.lengths
        )
        caches[ratio] = window, extra

    q, sinks = torch.zeros(3, 64, 512, dtype=torch.bfloat16), torch.randn(64)
    q[:, :HEADS] = torch.randn(3, HEADS, 512)  # SGLang pads a rank's heads to 64.
    for mode in ("DECODE", "TARGET_VERIFY"):
        for layer_id, ratio in enumerate(RATIOS):
            result = backend.forward(
                q=q, k=q, v=q, layer=engine.attention_layer(layer_id, HEADS), compress_ratio=ratio,
                forward_batch=step_of(1, mode=mode), attn_sink=sinks, save_kv_cache=False,
            )  # fmt: skip
            assert_matches(result, Problem(q[:, :HEADS], caches[ratio], sinks[:HEADS]).reference())

    assert len(schedules) == 2 * len(RATIOS)
    status = publisher.status
    assert [(each.layer, each.route) for each in status.plans[3]] == [
        (kind, "ours") for kind in ("swa", "c1", "c2")
    ]
    assert "stock indexer (its keys are FP4)" in status.detail and "stock block" in status.detail
