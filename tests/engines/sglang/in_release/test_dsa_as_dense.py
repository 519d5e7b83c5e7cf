"""GLM-5 on a dense backend, where SGLang skips the indexer and attends every key."""

import pytest
import torch

from . import dense_engine, dsa_engine, engine
from .dense_engine import History, make_runner

# isort: split
from sglang.srt.layers.attention.flashinfer_mla_backend import FlashInferMLAAttnBackend
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from sglang_wavefill.engines.sglang.backends.dense_build import build_dense
from sglang_wavefill.engines.sglang.flag import is_marked
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.settings import load_settings
from tests.helpers import assert_matches

CONTEXT, LENGTHS = 2_304, (2_200, 9)  # The indexer would have kept 2,048 keys.
GLM = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "index_topk": 2_048}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")


def glm_rank(dtype=torch.float16, row=576):
    pool = DSATokenToKVPool(
        size=2 * CONTEXT, dtype=dtype, kv_lora_rank=512, qk_rope_head_dim=64, layer_num=1,
        index_head_dim=128, kv_cache_dim=row, **dense_engine.COMMON | {"page_size": 64},
    )  # fmt: skip
    runner = make_runner(dense_engine.mla_layers(8), pool)
    slots = 1 + torch.randperm(2 * CONTEXT, dtype=torch.int32).view(2, CONTEXT)
    runner.req_to_token_pool.req_to_token = torch.cat([torch.zeros_like(slots[:1]), slots])
    runner.token_to_kv_pool = pool
    return runner


def extend_flashinfer(runner):
    """FlashInfer is not here, so the stock class is never constructed."""
    return build_dense(object.__new__(FlashInferMLAAttnBackend), runner, load_settings())


def test_the_indexer_chooses_no_keys_on_a_dense_backend(tmp_path, monkeypatch):
    flags = "--attention-backend flashinfer --decode-attention-backend wavefill"
    with engine.on_an_h100():
        args = engine.server_args(tmp_path, *flags.split(), config=GLM)
    assert is_marked(args) and engine.resolved_field(args, "attention_backend") == "flashinfer"

    monkeypatch.setattr(dsa_engine.dsa_indexer, "get_rope_wrapper", lambda *_, **__: None)
    (indexer,), runner = dsa_engine.make_runner().model, glm_rank()
    backend, batch = (
        object.__new__(FlashInferMLAAttnBackend),
        dense_engine.decode_batch(runner, [9]),
    )
    with forward_context(ForwardContext(attn_backend=backend)):
        assert indexer.forward_cuda(torch.zeros(1, 256), None, None, batch, 0) is None


@pytest.mark.parametrize("tokens", [1, 5])
def test_every_key_is_attended(tokens):
    runner = glm_rank()
    if tokens > 1:
        batch = dense_engine.verify_batch(dense_engine.speculating(runner, tokens), LENGTHS, tokens)
    else:
        batch = dense_engine.decode_batch(runner, LENGTHS)
    backend, info = extend_flashinfer(runner)
    assert info.description.startswith("MLA 8") and "skips the indexer" in info.indexer
    backend.init_forward_metadata(batch)
    history = History(runner, runner.model[0], LENGTHS, tokens)
    q, k, v = history.inputs()
    (q, q_rope), (k, k_rope) = latent_and_rope(q, 512), latent_and_rope(k, 512)
    result = backend.forward(q, k, v, runner.model[0], batch, q_rope=q_rope, k_rope=k_rope)
    assert_matches(result, history.attention())


def test_its_fp8_rows_are_refused():
    with pytest.raises(Unsupported, match="use --kv-cache-dtype bf16"):
        extend_flashinfer(glm_rank(torch.float8_e4m3fn, 656))
