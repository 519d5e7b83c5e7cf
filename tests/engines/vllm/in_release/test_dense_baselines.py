"""The race's dense baselines hand each kernel what vLLM's own backend hands it in a graph."""

import json
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from sglang_wavefill.bench.dense import wrappers
from sglang_wavefill.bench.dense.baselines_vllm import BACKENDS
from sglang_wavefill.engines.vllm.backends.dense_layers import kernel_key
from sglang_wavefill.engines.vllm.backends.dense_races import dense_races
from sglang_wavefill.settings import load_settings
from tests.engines.leaf_calls import (
    Leaves,
    allocate_on_the_cpu,
    assert_same_calls,
    baseline_on,
    flashinfer_wrappers,
)

from . import dense_engine as dense
from . import engine

LENGTHS, SMS = [70, 9], 132
FP8 = "--kv-cache-dtype", "fp8"
WINDOW = {"per_layer_sliding_window": 32, "logits_soft_cap": 50.0}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
VERIFY = "--speculative-config", json.dumps(NGRAM)
# These enlarge the graphs to vLLM's usual sizes, from which the Triton backend takes a threshold.
GRAPHS = "--max-cudagraph-capture-size", "64"
# For these, vLLM gives FlashInfer its defaults, or what it would work out for itself.
DEFAULTS = (
    *("q_len_per_req", "o_data_type", "pos_encoding_mode", "fixed_split_size", "seq_lens_cpu"),
    *("q_scale", "k_scale", "v_scale"),
)


@pytest.fixture
def leaves(monkeypatch):
    """The servers are stock's alone."""
    monkeypatch.setattr(engine, "FLAG", ())
    monkeypatch.setattr(wrappers, "FLASHINFER_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(type(current_platform), "num_compute_units", lambda *_: SMS)
    return Leaves(len(LENGTHS))


def on_sm120(monkeypatch):
    monkeypatch.setattr(type(current_platform), "capability", DeviceCapability(12, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (12, 0))


def race_after_a_graphed_step(server):
    """Takes the race when a server would, and then calls the first layer as a capture does."""
    config, layer = server.config, server.layers[0]
    tokens = config.num_speculative_tokens + 1
    key = kernel_key(layer, dtype=config.model_config.dtype, tokens=tokens, ranks=1)
    race = dense_races(config, {layer: key}, load_settings())[0]
    server.allocate_caches()
    batch, rows = server.batch(LENGTHS, [tokens] * 2, capturing=True), 2 * tokens
    server._lengths[:2] = torch.tensor(LENGTHS)  # Some backends overwrite them for a capture.
    with server.running(batch):
        if not key.spec.mla:
            layer(*dense.gqa_inputs(server, rows))
            return race
        layer.impl.scale = key.spec.dim**-0.5
        q = dense.normal(server, rows, dense.MLA_HEADS, dense.NOPE + dense.ROPE)
        new = dense.normal(server, rows, dense.RANK), dense.normal(server, rows, 1, dense.ROPE)
        layer(q, *new, output_shape=(rows, dense.MLA_HEADS * dense.NOPE))
    return race


def compare(leaves, server, stock, ignoring=()):
    race = race_after_a_graphed_step(server)
    engines = leaves.take()
    assert race.stock == stock
    step, attend = baseline_on(race, LENGTHS)
    attend(step.caches[0])
    ours = leaves.take()
    if "schedule" in ours and "max_seqlen_k" in ours["schedule"]:
        # A replay makes the schedule anew, for its own longest request.
        assert ours["schedule"]["max_seqlen_k"] == max(LENGTHS)
        ours["schedule"]["max_seqlen_k"] = engine.CONTEXT
    assert_same_calls(engines, ours, ignoring)
    return race


def assert_right(race):
    step, attend = baseline_on(race, LENGTHS[::-1])
    assert step.error_of(attend) < 0.01


@pytest.mark.parametrize(
    ("flags", "options", "sm120"),
    [((), {}, False), ((), WINDOW | {"sinks": torch.zeros(dense.HEADS)}, True), (FP8, {}, False),
     (VERIFY, {}, True)],
)  # fmt: skip
def test_triton(leaves, tmp_path, monkeypatch, flags, options, sm120):
    backend = import_module(f"{BACKENDS}.triton_attn")
    real = backend.unified_attention
    monkeypatch.setattr(backend, "unified_attention", leaves.kernel("triton", real))
    if sm120:
        on_sm120(monkeypatch)
    on_cuda = MagicMock(wraps=current_platform)
    on_cuda.is_cuda.return_value, on_cuda.get_device_name.return_value = True, "a card"
    monkeypatch.setattr(backend, "current_platform", on_cuda)
    flags = *dense.EXACT_STOCK, *GRAPHS, *flags
    race = compare(leaves, dense.gqa_server(tmp_path, *flags, layers=[options]), "vllm_triton")
    if not race.spec.fp8:  # The interpreter has no products in FP8.
        monkeypatch.setattr(backend, "unified_attention", real)
        assert_right(race)


@pytest.mark.parametrize("flags", [(), FP8, *[VERIFY] * (not engine.OLDEST)])
def test_triton_mla(leaves, tmp_path, monkeypatch, flags):
    backend = import_module(f"{BACKENDS}.mla.triton_mla")
    real = backend.decode_attention_fwd
    monkeypatch.setattr(backend, "decode_attention_fwd", leaves.kernel("triton", real))
    server = dense.mla_server(tmp_path, *dense.within("TRITON_MLA"), "--dtype", "float16", *flags)
    race = compare(leaves, server, "vllm_triton")
    if not race.spec.fp8:
        monkeypatch.setattr(backend, "decode_attention_fwd", real)
        assert_right(race)


def flash_attention(leaves, monkeypatch, backend, version):
    def result(given):
        return given["q_v"].contiguous() if "q_v" in given else None

    library = {
        "flash_attn_varlen_func": leaves.kernel("fa", result=result),
        "get_scheduler_metadata": leaves.kernel("schedule", result=torch.zeros(5).int()),
    }
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(**library))
    library |= {
        "get_flash_attn_version": lambda *_, **__: version,
        "_FA4_DENSE_ATTENTION_KERNEL": MagicMock(side_effect=library["flash_attn_varlen_func"]),
    }
    for module in (f"{BACKENDS}.fa_utils", f"{BACKENDS}.{backend}"):
        for name, function in library.items():
            monkeypatch.setattr(import_module(module), name, function, raising=False)


@pytest.mark.parametrize(
    ("version", "flags", "options"),
    [(2, (), {}), (2, VERIFY, WINDOW), (3, (), {}), (3, FP8, {}), (3, VERIFY, {}),
     (3, (), WINDOW | {"sinks": torch.zeros(dense.HEADS)}), (4, (), {})],
)  # fmt: skip
def test_flash_attention(leaves, tmp_path, monkeypatch, version, flags, options):
    flash_attention(leaves, monkeypatch, "flash_attn", version)
    flags = *dense.within("FLASH_ATTN"), *GRAPHS, *flags
    # 0.26 also passes scales to version 4, whose 16-bit kernel does not read them.
    scales = ("q_descale", "k_descale", "v_descale") * (version == 4 and engine.OLDEST)
    compare(leaves, dense.gqa_server(tmp_path, *flags, layers=[options]), f"fa{version}", scales)


@pytest.mark.parametrize("flags", [(), VERIFY])
def test_flash_attention_mla(leaves, tmp_path, monkeypatch, flags):
    flash_attention(leaves, monkeypatch, "mla.flashattn_mla", 3)
    monkeypatch.setattr(f"{BACKENDS}.mla.flashattn_mla.flash_attn_supports_mla", lambda: True)
    server = dense.mla_server(tmp_path, *dense.within("FLASH_ATTN_MLA"), *GRAPHS, *flags)
    compare(leaves, server, "fa3", ["cp_world_size"])


@pytest.mark.parametrize("flags", [(), FP8, VERIFY])
def test_flashmla(leaves, tmp_path, monkeypatch, flags):
    def schedule(cache_seqlens, rows, kv_heads, **options): ...

    def result(given):
        return torch.zeros(*given["q"].shape[:3], dense.RANK, dtype=torch.bfloat16), None

    lazy = SimpleNamespace()
    tensors = torch.zeros(4, 8, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    library = {
        "get_mla_metadata": lambda *_, **__: (lazy, None),
        "get_mla_metadata_dense_fp8": leaves.kernel("schedule", schedule, tensors),
        "flash_mla_with_kvcache": leaves.kernel("flashmla", result=result),
        "flash_mla_with_kvcache_fp8": leaves.kernel("flashmla_fp8", result=result),
        "is_flashmla_dense_supported": lambda: (True, None),
    }
    for module in (f"{BACKENDS}.mla.flashmla", "vllm.v1.attention.ops.flashmla"):
        for name, function in library.items():
            monkeypatch.setattr(import_module(module), name, function)
    server = dense.mla_server(tmp_path, *dense.within("FLASHMLA"), *GRAPHS, *flags)
    compare(leaves, server, "flashmla")


@pytest.fixture
def flashinfer(leaves, monkeypatch):
    """vLLM's FlashInfer backend on sm120, with a library that only records."""
    library, classes = MagicMock(), flashinfer_wrappers(leaves)
    library.configure_mock(**classes, xqa_batch_decode_with_kv_cache=leaves.kernel("xqa"))
    for name in ("", ".decode", ".prefill", ".utils", ".page", ".cascade"):
        monkeypatch.setitem(sys.modules, f"flashinfer{name}", library)
    backend = import_module(f"{BACKENDS}.flashinfer")
    xqa = library.xqa_batch_decode_with_kv_cache
    replaced = classes | {
        "flashinfer_xqa_batch_decode_with_kv_cache": xqa, "trtllm_batch_decode_with_kv_cache": xqa,
        "_get_trtllm_workspace_buffer": lambda: torch.zeros(16, dtype=torch.uint8),
        "fast_plan_decode": plan_for_a_graph, "_get_multi_ctas_kv_counter_buffer": MagicMock(),
    }  # fmt: skip
    for name, each in replaced.items():
        monkeypatch.setattr(backend, name, each, raising=False)
    # vLLM would otherwise ask NVIDIA's server whether it can fetch kernels.
    monkeypatch.setattr("vllm.utils.flashinfer.has_nvidia_artifactory", lambda: False)
    monkeypatch.setenv("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "16")
    allocate_on_the_cpu(monkeypatch)
    return backend


def plan_for_a_graph(wrapper, indptr_cpu, indices, last_page_len_cpu, **options):
    wrapper.plan(indptr_cpu, indices, last_page_len_cpu, **options)


@pytest.mark.parametrize(("flags", "options"), [(FP8, {}), ((), WINDOW)])
def test_flashinfer(leaves, flashinfer, tmp_path, monkeypatch, flags, options):
    on_sm120(monkeypatch)
    monkeypatch.setattr(flashinfer, "can_use_trtllm_attention", lambda *_, **__: False)
    flags = *dense.within("FLASHINFER"), *GRAPHS, *flags
    compare(leaves, dense.gqa_server(tmp_path, *flags, layers=[options]), "flashinfer", DEFAULTS)


@pytest.mark.parametrize(
    ("flags", "options"),
    [(FP8, {}), *[((), {"per_layer_sliding_window": 32}), (VERIFY, {})] * (not engine.OLDEST)],
)
def test_xqa(leaves, flashinfer, tmp_path, monkeypatch, flags, options):
    if not engine.OLDEST:  # 0.26 has it only on sm90.
        on_sm120(monkeypatch)
    monkeypatch.setattr(
        flashinfer, "can_use_trtllm_attention", lambda *_, is_prefill: not is_prefill
    )
    flags = *dense.within("FLASHINFER"), *GRAPHS, *flags
    # 0.26 reaches the same function through one that takes its name.
    compare(leaves, dense.gqa_server(tmp_path, *flags, layers=[options]), "xqa", ["backend"])
