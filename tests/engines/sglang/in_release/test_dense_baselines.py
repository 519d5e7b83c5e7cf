"""The race's dense baselines hand each kernel what SGLang's own backend hands it in a graph."""

import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from . import dense_engine, engine

# isort: split
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.test.kits.attention_unittest.attention_methods import mla_attention as mla_kit

from sglang_wavefill.bench.dense import wrappers
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.engines.sglang.backends.dense_build import _kernel_key
from sglang_wavefill.engines.sglang.backends.dense_pool import KvPool
from sglang_wavefill.engines.sglang.backends.dense_races import dense_races
from sglang_wavefill.race.dense import DenseRace
from sglang_wavefill.settings import load_settings
from tests.engines.leaf_calls import (
    Leaves,
    allocate_on_the_cpu,
    assert_same_calls,
    baseline_on,
    flashinfer_wrappers,
)

LENGTHS, WINDOW = (70, 9), 32
FP8 = torch.float8_e4m3fn


@pytest.fixture
def leaves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(wrappers, "FLASHINFER_WORKSPACE_BYTES", 16)
    return Leaves(len(LENGTHS))


def gqa(heads=4, window=0, cap=0.0, fp8=False, sinks=False):
    layer = RadixAttention(
        heads, 64, 64**-0.5, num_kv_heads=2, layer_id=0, logit_cap=cap,
        sliding_window_size=window - 1,
    )  # fmt: skip
    runner = dense_engine.make_runner([layer])
    runner.model_config.num_attention_heads = heads
    runner.model_config.hf_text_config.num_attention_heads = heads
    runner.model_config.hf_text_config.attn_logit_softcapping = cap
    runner.sliding_window_size = window - 1 if window else None
    if sinks:
        runner.model.sinks = torch.nn.Parameter(torch.zeros(heads))
    if fp8:
        runner.kv_cache_dtype, runner.kv_cache_dtype_str = FP8, "fp8_e4m3"
        runner.token_to_kv_pool = dense_engine.mha_pool(FP8)
        layer.k_scale = layer.v_scale = torch.ones(())
        layer.k_scale_float = layer.v_scale_float = 1.0
    return runner, layer


def mla(page_size=1, fp8=False):
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    case = mla_kit.MLAAttentionCase(
        "wavefill", "triton", engine.ForwardMode.DECODE, 4, page_size, (1,) * dense_engine.REQUESTS
    )
    context = dense_engine.CONTEXT
    runner = mla_kit.MockMLAModelRunner(
        case=case, dtype=torch.float16, device="cpu", max_context_len=context, fp8_kv_cache=fp8,
        model_config=mla_kit.TinyMLAModelConfig(
            num_heads=4, hidden_size=256, context_len=context, **shape
        ),
        **shape,
    )  # fmt: skip
    layer = RadixAttention(4, 576, 576**-0.5, num_kv_heads=1, layer_id=0, v_head_dim=512)
    return dense_engine.flag(runner, [layer]), layer


def race_after_a_graphed_step(make_backend, runner, layer, tokens=1):
    """Captures a graph as the runner does, refills it, and calls the layer. Returns its race."""
    if tokens > 1:
        batch = dense_engine.verify_batch(dense_engine.speculating(runner, tokens), LENGTHS, tokens)
        batch.spec_info.custom_mask = torch.ones(tokens * sum(LENGTHS), dtype=torch.bool)
    else:
        batch = dense_engine.decode_batch(runner, LENGTHS)
    batch, backend = dense_engine.whole(batch), make_backend(runner)
    backend.init_cuda_graph_state(len(LENGTHS), len(LENGTHS) * tokens)
    backend.init_forward_metadata_out_graph(batch, in_capture=True)
    backend.init_forward_metadata_in_graph(batch)
    key = _kernel_key(runner, KvPool(runner.token_to_kv_pool), runner.model, layer, tokens)
    q, k, v = (
        torch.zeros(len(LENGTHS) * tokens, *shape, dtype=runner.dtype)
        for shape in ((key.spec.heads, key.spec.dim), (key.spec.kv_heads, key.spec.dim),
                      (key.spec.kv_heads, key.spec.v_dim))
    )  # fmt: skip
    options = {"sinks": runner.model.sinks} if key.sinks_dtype else {}
    attend = backend.forward_extend if tokens > 1 else backend.forward_decode
    attend(q, k, v, layer, batch, save_kv_cache=False, **options)
    race, *_ = dense_races(backend, runner, {layer: key}, load_settings())
    assert isinstance(race, DenseRace)
    return race


def compare(leaves, race, ignoring=()):
    engines = leaves.take()
    step, attend = baseline_on(race, LENGTHS)
    attend(step.caches[0])
    assert_same_calls(engines, leaves.take(), ignoring)


LAYERS = {
    "gqa": gqa,
    "window": lambda: gqa(window=WINDOW, cap=50.0, sinks=True),
    "fp8": lambda: gqa(fp8=True),
    "mla": mla,
    "mla_fp8": lambda: mla(fp8=True),
}


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("kind", LAYERS)
def test_triton(leaves, kind, tokens, monkeypatch):
    name = "extend_attention" if tokens > 1 else "decode_attention"
    module = import_module(f"{OPS}.{name}")
    real = getattr(module, f"{name}_fwd")
    monkeypatch.setattr(module, f"{name}_fwd", leaves.kernel(name, real))
    monkeypatch.setattr(
        sys.modules[TritonAttnBackend.__module__], "get_device_core_count", lambda _: 132
    )
    race = race_after_a_graphed_step(TritonAttnBackend, *LAYERS[kind](), tokens)
    # Only AMD's kernels read these.
    unread = ("enable_lean", "lean_Mp", "lean_Lp", "lean_Op", "lean_locks", "uneven_batch")
    if race.spec.window and tokens == 1:  # Some releases list one key too few.
        unread += ("kv_indptr",)
    compare(leaves, race, unread)
    if not race.spec.fp8:  # The interpreter has no products in FP8.
        monkeypatch.setattr(module, f"{name}_fwd", real)
        step, attend = baseline_on(race, LENGTHS[::-1])
        assert step.error_of(attend) < 0.01


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("kind", LAYERS)
def test_flash_attention(leaves, kind, tokens, monkeypatch):
    stock = dense_engine.stock_class("FlashAttentionBackend", monkeypatch)
    kernel = leaves.kernel("fa3", result=lambda given: given.get("qv", given["q"]).contiguous())
    planner = leaves.kernel("schedule", result=torch.zeros(5, dtype=torch.int32))
    for library in ("sgl_fa3", "sgl_kernel.flash_attn"):
        sys.modules[library].get_scheduler_metadata = planner
    for module in (stock.__module__, f"{OPS}.flash_attention"):
        monkeypatch.setattr(import_module(module), "flash_attn_with_kvcache", kernel, raising=False)

    def backend(runner):
        built = stock(runner)
        built.flash_attn_with_kvcache = kernel
        return built

    race = race_after_a_graphed_step(backend, *LAYERS[kind](), tokens)
    engines = leaves.take()
    if not engines["fa3"].get("scheduler_metadata"):
        engines.pop("schedule", None)
    step, attend = baseline_on(race, LENGTHS)
    attend(step.caches[0])
    assert engines["fa3"]["ver"] == 3
    # The bounds of new keys are read only with such keys.
    assert_same_calls(engines, leaves.take(), ("ver", "cu_seqlens_k_new"))


@pytest.fixture
def flashinfer(leaves, monkeypatch):
    """Returns a function that gives a FlashInfer backend's class, on wrappers that only record."""
    classes = flashinfer_wrappers(leaves)

    def backend(name):
        stock = dense_engine.stock_class(name, monkeypatch)
        module = sys.modules[stock.__module__]
        others = dict.fromkeys(["BatchPrefillWithRaggedKVCacheWrapper"], MagicMock())
        for wrapper, fake in (classes | others).items():
            monkeypatch.setattr(module, wrapper, fake, raising=False)
        for replayed_plan in ("fast_decode_plan", "fast_mla_decode_plan"):
            monkeypatch.setattr(module, replayed_plan, MagicMock(), raising=False)
        monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(**classes))
        return stock

    monkeypatch.setenv("SGLANG_FLASHINFER_WORKSPACE_SIZE", "16")
    allocate_on_the_cpu(monkeypatch)
    return backend


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("options", [{}, {"heads": 8}, {"fp8": True}, {"window": WINDOW}], ids=str)
def test_flashinfer(leaves, flashinfer, options, tokens):
    stock = flashinfer("FlashInferAttnBackend")
    race = race_after_a_graphed_step(stock, *gqa(**options), tokens)
    # A wrapper that was planned without a window leaves it to the lists and the mask.
    compare(leaves, race, ["window_left"])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("fp8", [False, True])
def test_flashinfer_mla(leaves, flashinfer, fp8, tokens):
    stock = flashinfer("FlashInferMLAAttnBackend")
    compare(leaves, race_after_a_graphed_step(stock, *mla(fp8=fp8), tokens))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("fp8", [False, True])
def test_flashmla(leaves, flashinfer, fp8, tokens, monkeypatch):
    def schedule(cache_seqlens, rows, kv_heads, **options): ...

    flashinfer("FlashInferMLAAttnBackend")
    stock = dense_engine.stock_class("FlashMLABackend", monkeypatch)
    plan = torch.zeros(4, 8, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    library = {
        "get_mla_metadata": leaves.kernel("schedule", schedule, plan),
        "flash_mla_with_kvcache": leaves.kernel(
            "flashmla", result=lambda given: (torch.zeros(*given["q"].shape[:3], 512), None)
        ),
        "scaled_fp8_quant": lambda rows, scale: (rows.to(FP8), scale),
    }
    monkeypatch.setitem(sys.modules, f"{OPS}.flash_mla_interface", SimpleNamespace(**library))
    for name, function in library.items():
        monkeypatch.setattr(sys.modules[stock.__module__], name, function, raising=False)
    quantisers = import_module("sglang.kernels.ops.quantization.fp8_kernel")
    monkeypatch.setattr(quantisers, "scaled_fp8_quant", library["scaled_fp8_quant"])
    card = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    compare(leaves, race_after_a_graphed_step(stock, *mla(64, fp8), tokens))


def test_flash_attention_4_has_no_race(monkeypatch):
    runner, layer = gqa()
    stock = dense_engine.stock_class("FlashAttentionBackend", monkeypatch)(runner)
    key = _kernel_key(runner, KvPool(runner.token_to_kv_pool), runner.model, layer, 1)
    wide = replace(key, spec=replace(key.spec, dim=512, v_dim=512))
    races = dense_races(stock, runner, {"narrow": key, "wide": wide}, load_settings())
    assert [(race.spec.kind, race.stock) for race in races] == [
        ("full", "fa3"),
        ("sharing", "unshared"),
    ]
    assert races[0].spec == key.spec
