"""A dense server that we cannot serve keeps its default backend, and says why."""

from pathlib import Path
from unittest.mock import MagicMock

import pytest
import sglang
import torch

from . import dense_engine, engine
from .dense_engine import LLAMA, build, decode_batch, gqa_layer, make_runner, speculating

# isort: split
from sglang.srt import runtime_context
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache import memory_pool

from sglang_wavefill.engines.sglang import plugin
from sglang_wavefill.engines.sglang.backends import dense, dense_build
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense import decoder, selftest

GPT_OSS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}


def in_context(accessor, **values):
    """What our adapter reads from the engine's context, each at a path that must exist."""

    def apply(runner, patch):
        context = engine.overriding(getattr(runtime_context, accessor)(), **values)
        patch.setattr(dense_build, "runtime_context", engine.overriding(runtime_context))
        patch.setattr(dense_build.runtime_context, accessor, lambda: context)

    return apply


def in_execution(group, **values):
    def apply(runner, patch):
        changed = engine.overriding(getattr(runtime_context.get_exec(), group), **values)
        in_context("get_exec", **{group: changed})(runner, patch)

    return apply


def on_layer(**values):
    return lambda runner, _: vars(runner.model[0]).update(values)


def with_arguments(**values):
    return lambda r, p: p.setattr(r, "server_args", engine.overriding(r.server_args, **values))


def an_fp4_cache(runner, patch):
    runner.pool_for_us = object.__new__(memory_pool.MHATokenToKVPoolFP4)


def chunked_attention(runner, patch):
    runner.model[0].use_irope, runner.attention_chunk_size = True, 8_192


def bidirectional_drafts(runner, patch):
    speculating(runner, 4).model[0].attn_type = AttentionType.DECODER_BIDIRECTIONAL


def scaled_fp8_mla(runner, patch):
    layer, _ = runner.model = torch.nn.Sequential(*dense_engine.mla_layers())
    layer.k_scale = layer.v_scale = 0.5
    runner.pool_for_us = dense_engine.mla_pool(torch.float8_e4m3fn)


def a_kernel_that_does_nothing(_, patch):
    patch.setattr(decoder, "check_key", selftest.check_key)
    patch.setattr(selftest, "launch_dense", lambda *_, **__: None)


CAUSES = {
    "top-k 4 drafts a tree": lambda r, p: speculating(r, 8, topk=4),
    "with NGRAM": lambda r, p: speculating(r, 4, "NGRAM"),
    "with DFLASH": lambda r, p: speculating(r, 4, "DFLASH"),
    "with DSPARK": lambda r, p: speculating(r, 4, "DSPARK"),
    "17 speculative draft tokens": lambda r, p: speculating(r, 17),
    "not causal": bidirectional_drafts,
    "deterministic": with_arguments(enable_deterministic_inference=True),
    "context parallelism": in_context("get_parallel", attn_dcp_size=2),
    "context parallelism is": in_context("get_parallel", enable_prefill_cp=True),
    "unified KV memory": in_context("get_memory", enable_unified_memory=True),
    "two-batch overlap": in_execution("overlap", enable_two_batch_overlap=True),
    "diffusion": in_execution("dllm", dllm_algorithm="LowConfidence"),
    "layer 7 has no KV cache": on_layer(layer_id=7),
    "MHATokenToKVPoolFP4": an_fp4_cache,
    "layout is hnd": lambda r, p: p.setattr(r.token_to_kv_pool, "kv_cache_layout", "hnd"),
    "modifies their scores": on_layer(xai_temperature_len=1_024),
    "cross-attention": on_layer(is_cross_attention=True),
    "key dim 72": on_layer(qk_head_dim=72),
    "chunked local attention": chunked_attention,
    "scale an FP8 MLA cache": scaled_fp8_mla,
    "InklingForCausalLM": lambda r, p: p.setattr(
        r.model_config.hf_config, "architectures", ["InklingForCausalLM"]
    ),
    "torch.float32": lambda r, p: p.setattr(r, "dtype", torch.float32),
    "no attention layer": lambda r, p: p.setattr(r, "model", torch.nn.Module()),
    "failed the start-up check": a_kernel_that_does_nothing,
}


@pytest.mark.parametrize("reason", CAUSES)
def test_the_default_is_kept_loudly(reason, monkeypatch, wavefill_log):
    runner = make_runner()
    CAUSES[reason](runner, monkeypatch)
    assert type(build(runner)) is TritonAttnBackend
    (warning,) = wavefill_log()
    assert "keeping stock" in warning and reason in warning
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match=reason):
        build(runner)


def test_route_ours_overrides_the_default(monkeypatch):
    runner = make_runner([gqa_layer(heads=256)])
    monkeypatch.setattr(dense_build, "TRITON", "some other backend")
    assert type(build(runner)) is TritonAttnBackend
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    assert type(build(runner)).__name__ == "WavefillTritonAttnBackend"


def test_a_backend_that_we_do_not_extend_is_kept(wavefill_log):
    backend = engine.ATTENTION_BACKENDS["torch_native"](make_runner())
    assert type(backend).__name__ == "TorchNativeAttnBackend"
    assert "TorchNativeAttnBackend, which we do not extend" in wavefill_log()[0]


def test_a_backend_that_only_prefills_is_left_alone(wavefill_log):
    runner = make_runner()
    runner.prefill_attention_backend_str, runner.decode_attention_backend_str = "triton", "fa3"
    assert type(build(runner)) is TritonAttnBackend and not wavefill_log()


def test_the_classes_that_we_extend_exist():
    folder = Path(sglang.__file__).parent / "srt" / "layers" / "attention"
    sources = "".join(path.read_text() for path in folder.glob("*_backend.py"))
    assert all(f"class {name}(" in sources for name in dense_build.EXTENDED)


def test_layers_in_a_plain_dict_are_found():
    runner = make_runner([])
    runner.model.attention_instances = {0: gqa_layer()}
    assert type(build(runner)).__name__ == "WavefillTritonAttnBackend"


def test_stock_serves_when_the_index_lists_do_not_fit(monkeypatch, wavefill_log):
    backend = build(make_runner())
    monkeypatch.setattr(decoder, "MAX_ENTRIES", 1_000)
    backend.init_cuda_graph_state(4, 4)
    assert hasattr(backend, "cuda_graph_attn_logits") and "do not fit" in wavefill_log()[-1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"score_mod": abs}, "score_mod"), ({"sinks": torch.ones(1, 4)}, "sinks")],
)
def test_a_call_that_we_cannot_serve_hands_every_step_to_stock(
    options, reason, monkeypatch, wavefill_log
):
    stock, runner = MagicMock(), make_runner()
    names = ["init_cuda_graph_state", "init_forward_metadata_out_graph"]
    names += ["init_forward_metadata_in_graph", "forward_decode"]
    for name in names:
        monkeypatch.setattr(TritonAttnBackend, name, getattr(stock, name))
    backend, batch, rows = build(runner), decode_batch(runner, [5]), torch.zeros(1, 4, 64).half()
    backend.init_cuda_graph_state(4, 4)
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    backend.init_forward_metadata_in_graph(batch)
    assert not stock.mock_calls and backend.get_fused_kv_write_buffers(gqa_layer(), batch) is None

    backend.forward(rows, rows[:, :2], rows[:, :2], runner.model[0], batch, **options)
    backend.init_forward_metadata_out_graph(batch)
    assert [call[0] for call in stock.method_calls] == [*names, names[1]]
    assert stock.forward_decode.call_args.kwargs.keys() == options.keys()
    assert "keeping stock" in wavefill_log()[-1] and reason in wavefill_log()[-1]


def test_it_is_refused_once_a_graph_holds_our_kernels(monkeypatch):
    """That graph would replay without its schedule."""
    runner = make_runner()
    backend, batch, rows = build(runner), decode_batch(runner, [5]), torch.zeros(1, 2, 64).half()
    arguments = torch.zeros(1, 4, 64).half(), rows, rows, runner.model[0], batch
    monkeypatch.setattr(dense, "_is_capturing", lambda _: True)
    backend.init_forward_metadata(batch)
    backend.forward(*arguments)
    with pytest.raises(Unsupported, match="score_mod, and graphs"):
        backend.forward(*arguments, score_mod=abs)


@pytest.mark.parametrize("flag", ["--attention-backend", "--decode-attention-backend"])
@pytest.mark.parametrize("config", [LLAMA, GPT_OSS], ids=["llama", "gpt-oss"])
def test_either_flag_leaves_the_engines_own_choices(flag, config, tmp_path):
    ours = engine.server_args(tmp_path, flag, "wavefill", config=config)
    stock = engine.server_args(tmp_path, config=config)
    assert getattr(ours, plugin.MARK)
    for phase in ("", "prefill_", "decode_"):
        name = f"{phase}attention_backend"
        assert engine.resolved_field(ours, name) == engine.resolved_field(stock, name)


def test_a_named_decode_backend_takes_precedence(tmp_path, wavefill_log):
    flags = ("--attention-backend", "wavefill", "--decode-attention-backend", "triton")
    assert not hasattr(engine.server_args(tmp_path, *flags, config=LLAMA), plugin.MARK)
    assert "--decode-attention-backend triton takes precedence" in wavefill_log()[0]
