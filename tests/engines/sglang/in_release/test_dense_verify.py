"""A chain of drafts through our dense backend, against attention computed from scratch."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, engine
from .dense_engine import LLAMA, History, build, gqa_layer, make_runner, speculating, verify_batch

# isort: split
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import build_replay_fb_view
from sglang.srt.speculative import eagle_worker_common

from sglang_wavefill.engines.sglang import support
from sglang_wavefill.engines.sglang.args import parse_serve_arguments
from sglang_wavefill.engines.sglang.backends.dense_build import build_dense
from sglang_wavefill.engines.sglang.defaults import captured_batches, with_draft_defaults
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.ops.dense.params import latent_and_rope
from sglang_wavefill.settings import load_settings
from tests.helpers import assert_matches

DRAFTS = 4
LENGTHS = (130, 1 + DRAFTS, 34)


@pytest.fixture(autouse=True)
def strict_and_small(monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "3")
    monkeypatch.setattr(TritonAttnBackend, "forward_extend", None)  # Stock must not be what ran.
    torch.manual_seed(0)


def start(layers, pool, drafts=DRAFTS, **speculation):
    runner = speculating(make_runner(layers, pool), drafts, **speculation)
    backend, batch = build(runner), verify_batch(runner, LENGTHS, drafts)
    backend.init_forward_metadata(batch)
    return runner, backend, batch


@pytest.mark.parametrize(
    ("pool", "algorithm"), [(dense_engine.mha_pool, "EAGLE3"), (dense_engine.window_pool, "EAGLE")]
)
def test_full_and_window_layers_with_sinks_and_a_cap(pool, algorithm, wavefill_log):
    layers = [gqa_layer(0, logit_cap=1.5), gqa_layer(1, sliding_window_size=31)]
    runner, backend, batch = start(layers, pool(), algorithm=algorithm)
    assert "4/2x64 verify 4 window 32 within TritonAttnBackend" in wavefill_log()[0]
    for layer, keys, sinks in zip(layers, (None, 32), (None, torch.randn(4)), strict=True):
        history = History(runner, layer, LENGTHS, DRAFTS)
        result = backend.forward(*history.inputs(), layer, batch, sinks=sinks)
        assert_matches(result, history.attention(keys, sinks))


@pytest.mark.parametrize("split", [False, True])
def test_mla_with_rows_left_over_from_dividing_the_batch_among_ranks(split):
    layers = dense_engine.mla_layers()
    runner, backend, batch = start(layers, dense_engine.mla_pool(), algorithm="STANDALONE")
    history, options = History(runner, layers[0], LENGTHS, DRAFTS), {}
    q, k, v = history.inputs(padding=2)
    batch.out_cache_loc = torch.cat([batch.out_cache_loc, torch.tensor([0, 0])])
    if split:
        (q, q_rope), (k, k_rope) = latent_and_rope(q, 512), latent_and_rope(k, 512)
        options = {"q_rope": q_rope, "k_rope": k_rope}
    result = backend.forward(q, k, v, layers[0], batch, **options)
    assert_matches(result[:-2], history.attention())
    assert (result[-2:] == 0).all()


def test_rows_left_over_in_the_window_pool_and_no_lengths_on_the_host():
    layer = gqa_layer(1, sliding_window_size=31)
    runner, backend, batch = start([layer], dense_engine.window_pool())
    batch.seq_lens_sum = None
    backend.init_forward_metadata(batch)
    history = History(runner, layer, LENGTHS, DRAFTS)
    result = backend.forward(*history.inputs(padding=3), layer, batch)
    assert_matches(result[:-3], history.attention(32))


def test_an_fp8_cache_with_scales():
    layer = gqa_layer()
    layer.k_scale, layer.v_scale = torch.tensor(0.25), torch.tensor(0.03125)
    runner, backend, batch = start([layer], dense_engine.mha_pool(torch.float8_e4m3fn))
    history = History(runner, layer, LENGTHS, DRAFTS)
    assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention())


def test_adaptive_speculation_gets_a_backend_for_each_number_of_drafts():
    layer = gqa_layer()
    runner, backend, _ = start([layer], dense_engine.mha_pool())
    backends = {DRAFTS: backend, 1: build(speculating(runner, 1))}
    for drafts, backend in backends.items():
        batch = verify_batch(runner, LENGTHS, drafts)
        backend.init_forward_metadata(batch)
        history = History(runner, layer, LENGTHS, drafts)
        assert_matches(backend.forward(*history.inputs(), layer, batch), history.attention())


def replay_view(batch, requests):
    """The engine's own, of a batch that is padded already. What we do not read is a mock."""
    live = MagicMock(forward_mode=batch.forward_mode, spec_info=batch.spec_info, seq_lens_sum=None)
    buffers = MagicMock(req_pool_indices=batch.req_pool_indices, seq_lens=batch.seq_lens)
    given = {"forward_batch": live, "buffers": buffers, "bs": batch.batch_size, "raw_bs": requests}
    code = build_replay_fb_view.__code__
    others = dict.fromkeys(code.co_varnames[: code.co_argcount])
    return build_replay_fb_view(**others | given | {"capture_forward_mode": batch.forward_mode})


def test_replay_refills_the_captured_buffers_and_padding_gets_no_keys():
    layer = gqa_layer(1, sliding_window_size=99)
    runner = speculating(make_runner([layer], dense_engine.window_pool()), DRAFTS)
    backend = build(runner)
    backend.init_cuda_graph_state(8, 8 * DRAFTS)
    backend.init_forward_metadata_out_graph(verify_batch(runner, [], DRAFTS, 5), in_capture=True)
    captured = backend._group_metadata

    batch = verify_batch(runner, LENGTHS, DRAFTS, padding=2)
    backend.init_forward_metadata_out_graph(replay_view(batch, len(LENGTHS)))
    backend.init_forward_metadata_in_graph(batch)
    history, backend._group_metadata = History(runner, layer, LENGTHS, DRAFTS), captured
    runner.req_to_token_pool.req_to_token.zero_()  # The scheduler may, once a replay has begun.
    result = backend.forward(*history.inputs(padding=2 * DRAFTS), layer, batch)
    assert_matches(result[: 3 * DRAFTS], history.attention(100))
    assert (result[3 * DRAFTS :] == 0).all()
    assert not hasattr(backend, "cuda_graph_attn_logits")


@pytest.mark.parametrize("name", dense_engine.STOCK_MODULES)
def test_the_other_classes_verify_with_none_of_their_own_state(name, monkeypatch):
    """Their libraries are not here, so they are never constructed."""
    stock = dense_engine.stock_class(name, monkeypatch)
    layers = dense_engine.mla_layers() if "MLA" in name else [gqa_layer()]
    pool = dense_engine.mla_pool() if "MLA" in name else dense_engine.mha_pool()
    runner = speculating(make_runner(layers, pool), DRAFTS)
    runner.token_to_kv_pool = pool
    backend, _ = build_dense(object.__new__(stock), runner, load_settings())

    batch = verify_batch(runner, LENGTHS[1:], DRAFTS)
    backend.init_cuda_graph_state(4, 4 * DRAFTS)
    assert backend.get_cuda_graph_seq_len_fill_value() == 1 and not backend.verify_mask.is_read
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    backend.init_forward_metadata_in_graph(batch)
    backend.on_after_cuda_graph_warmup()
    backend.update_verify_buffers_to_fill_after_draft(batch.spec_info, 4)
    history = History(runner, layers[0], LENGTHS[1:], DRAFTS)
    assert_matches(backend.forward(*history.inputs(), layers[0], batch), history.attention())


def test_the_worker_builds_its_mask_in_our_small_buffer(monkeypatch):
    runner, backend, batch = start([gqa_layer()], dense_engine.mha_pool())
    assert backend.verify_mask is None  # Without graphs, stock could yet need the whole mask.
    backend.init_cuda_graph_state(8, 8 * DRAFTS)
    build_tree = MagicMock(return_value=[None] * 6)  # It needs SGLang's binaries.
    monkeypatch.setattr(eagle_worker_common, "build_tree_kernel_efficient", build_tree)
    runner.attn_backend, batch.seq_lens_sum = backend, None
    eagle_worker_common.build_eagle_verify_input(
        batch, MagicMock(), None, None, None, None,
        target_worker=SimpleNamespace(model_runner=runner), topk=1, num_steps=DRAFTS - 1,
        num_draft_tokens=DRAFTS, tree_mask_mode=None, device="cpu",
    )  # fmt: skip
    mode, buffer = build_tree.call_args.args[-2:]
    assert (mode.name, buffer.shape) == ("QLEN_ONLY", (8 * DRAFTS * DRAFTS,))


def test_the_plan_streams_correction_is_stocks_only_after_a_fallback(monkeypatch):
    stock = MagicMock()
    monkeypatch.setattr(TritonAttnBackend, "update_verify_buffers_to_fill_after_draft", stock)
    monkeypatch.delenv("SGLANG_WAVEFILL_STRICT")
    backend = build(speculating(make_runner(), DRAFTS))
    backend.update_verify_buffers_to_fill_after_draft("drafts", 4)
    stock.assert_not_called()

    monkeypatch.setattr(decoder, "MAX_ENTRIES", 1_000)
    backend.init_cuda_graph_state(4, 4 * DRAFTS)
    backend.update_verify_buffers_to_fill_after_draft("drafts", 4)
    stock.assert_called_once_with("drafts", 4)
    assert backend.verify_mask.is_read


@pytest.mark.parametrize("change", [{"topk": 2}, {"draft_token_num": 2}])
def test_a_step_that_is_not_our_chain_is_refused(change):
    _, backend, batch = start([gqa_layer()], dense_engine.mha_pool())
    vars(batch.spec_info).update(change)
    with pytest.raises(Unsupported, match="not a chain of 4"):
        backend.init_forward_metadata(batch)


def test_prefill_is_stocks_and_so_loudly_is_a_step_with_no_drafts(monkeypatch, wavefill_log):
    _, backend, _ = start([gqa_layer()], dense_engine.mha_pool())
    stock, lines = MagicMock(), len(wavefill_log())
    for name in ("init_forward_metadata", "forward_extend", "forward_decode"):
        monkeypatch.setattr(TritonAttnBackend, name, getattr(stock, name))
    for mode in ("EXTEND", "DECODE"):
        backend.init_forward_metadata(batch := engine.forward_batch(mode))
        result = backend.forward(0, 0, 0, gqa_layer(), batch)
        stock.init_forward_metadata.assert_called_with(batch)
        assert result is getattr(stock, f"forward_{mode.lower()}").return_value
    (warning,) = wavefill_log()[lines:]
    assert "no drafts, on stock attention" in warning


def test_a_draft_model_keeps_its_backend(wavefill_log):
    runner = speculating(make_runner(), DRAFTS)
    runner.is_draft_worker = True
    assert type(build(runner)) is TritonAttnBackend and not wavefill_log()


def with_another_prefill(mode):
    runner = make_runner([gqa_layer()], dense_engine.mha_pool())
    runner.prefill_attention_backend_str, runner.decode_attention_backend_str = "fa3", "triton"
    runner.server_args = engine.overriding(runner.server_args, speculative_attention_mode=mode)
    return speculating(runner, DRAFTS, speculative_attention_mode=mode)


def test_with_two_backends_we_serve_only_where_verify_goes():
    with pytest.raises(Unsupported, match="verifies on the prefill backend, fa3"):
        build(with_another_prefill("prefill"))
    runner, prefill = with_another_prefill("decode"), MagicMock()
    hybrid = HybridAttnBackend(runner, prefill, build(runner))
    (layer,), batch = runner.model, verify_batch(runner, LENGTHS, DRAFTS)
    hybrid.init_cuda_graph_state(4, 4 * DRAFTS)
    hybrid.init_forward_metadata_out_graph(batch)
    history = History(runner, layer, LENGTHS, DRAFTS)
    assert_matches(hybrid.forward(*history.inputs(), layer, batch), history.attention())
    assert not prefill.mock_calls and not hybrid.verify_mask.is_read


@pytest.mark.parametrize("name", support.DENSE_NAMES)
def test_mla_models_verify_in_the_absorbed_form(name):
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry

    batch = verify_batch(make_runner(), LENGTHS, DRAFTS)
    batch.extend_prefix_lens_cpu = batch.attn_cp_metadata = None
    attention = SimpleNamespace(flashinfer_mla_disable_ragged=False, qk_rope_head_dim=64)
    assert AttentionBackendRegistry.get_handler(name)(attention, batch).name == "MLA"


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("LlamaForCausalLM", "eagle3"),
        ("LlamaForCausalLM", "STANDALONE"),
        ("LlamaForCausalLM", "EAGLE --speculative-adaptive"),
        ("MistralForCausalLM", "EAGLE"),
        ("LlamaForCausalLM", "EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1"),
    ],
)
def test_check_foresees_the_engines_defaults(architecture, flags, tmp_path):
    words = f"--speculative-draft-model-path {tmp_path} --speculative-algorithm {flags}".split()
    config = LLAMA | {"architectures": [architecture]}
    args = engine.server_args(tmp_path, *words, config=config)
    ours = with_draft_defaults(parse_serve_arguments(words), architecture)
    chain = ours.speculative_eagle_topk == 1
    for name in ("algorithm", "eagle_topk", "attention_mode", *["num_draft_tokens"] * chain):
        name = f"speculative_{name}"
        assert getattr(ours, name) == engine.resolved_field(args, name)
    most = engine.resolved_field(args, "max_running_requests")
    sizes = engine.resolved_field(args, "cuda_graph_config").decode.bs
    assert captured_batches(ours, is_v4=False) == [size for size in sizes if size <= most]
