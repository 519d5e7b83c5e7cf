"""A benchmark-only plugin, loaded in every arm. `BENCH_SHIM` lists what it does.

pad     Pad a rank's q to 64 heads, as SGLang does under tensor parallelism.
unpad   After `pad`, leave it out of decode steps, as a patch to the model could.
seed    Give the dummy weights a realistic scale. SGLang's own are nearly all zero in FP8.
fill    Fill V4's or DSA's caches with random keys, for a server that skips prefill.
break   Make our kernel miss the newest 32 keys, or half of DSA's, after the start-up check.
invert  Make our indexer choose the worst keys, after the start-up check.
exact   Replace DSA's attention with float64 arithmetic, in CUDA graphs only.
audit   Run stock's dense decode after ours, outside graphs, and print how far they differ.
window  Make Triton's decode attend a window's oldest key too, as FlashAttention and we do.
host    Print the host's median time in the attention backend's calls, and stop full garbage
        collections.
gauge   Add the scheduler's memory, Triton compiles and V4's multi-stream calls to `/server_info`.
parts   Time one step at each batch size without each part of the fused block.
sharing Time one step at each batch size with and without the search for shared prefixes.

In vLLM it has only `seed`, `break`, `invert`, `exact`, `host` and `parts`.
"""

import gc
import os
import zlib
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch
import triton
from block_variants import RUNNER_MODULE, time_sglang_step, time_vllm_step
from exact_attention import EXACT, on_fp8_rows
from host_times import stop_full_collections, time_sglang, time_vllm
from random_caches import FILLS
from sharing_variants import time_sharing

DENSE = "sglang_wavefill.engines.sglang.backends.dense"
DSA_BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"
TRITON_BACKEND = "sglang.srt.layers.attention.triton_backend.TritonAttnBackend"
RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
REPLAY = f"{RUNNER_MODULE}.DecodeCudaGraphRunner.execute"
# Not `get_internal_state`: SGLang patches a target once, and wavefill hooks that one later.
MEMORY_USAGE = "sglang.srt.managers.scheduler_components.memory_usage.build_memory_usage"
BROKEN_KEYS = 32
FP8_WEIGHT_STD = 64.0
# Sharpens attention as training does. With flat scores its output would be near zero.
NORM_GAINS = {"kv_norm.weight": 2.0, "compressor.norm.weight": 2.0, "q_a_layernorm.weight": 1.5}
# Gemma 4 does not scale its logits, and leaves that to this norm.
GEMMA_NORM_GAINS = {"q_norm.weight": 0.125}
PROJECTION_GAINS = {"qkv_proj.weight": 1.7, "self_attn.q_proj.weight": 3.0}


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    weights = "sglang.srt.model_loader.weight_utils.initialize_dummy_weights"
    gauges = Gauges()
    hooks = {
        "pad": [(weights, "AFTER", pad)],
        "unpad": [("sglang.srt.models.deepseek_v4.MQALayer.forward", "BEFORE", unpad)],
        "seed": [(weights, "AFTER", seed)],
        "fill": [
            *((f"sglang.srt.mem_cache.{name}", "AFTER", fill) for name, fill in FILLS.items()),
            # The fake transfer takes requests with no prefill host, then fails to format one.
            ("sglang.srt.disaggregation.decode._bootstrap_addr", "REPLACE", lambda _: ""),
        ],
        "audit": [(f"{DENSE}.WavefillDecode.forward_decode", "AROUND", audit)],
        "exact": [(f"{DSA_BACKEND}.{name}", "AROUND", hook) for name, hook in EXACT.items()],
        "break": [
            ("sglang_wavefill.ops.sparse.decoder.SparseDecoder.run", "BEFORE", skip_keys),
            ("sglang_wavefill.ops.dense.decoder.DenseDecoder.run", "BEFORE", misread_keys),
        ],
        "invert": [("sglang_wavefill.ops.indexer.scorer.IndexerScorer.run", "AFTER", invert)],
        "window": [(f"{TRITON_BACKEND}.__init__", "AFTER", widen_window)],
        "host": [(f"{RUNNER}.init_attention_backends", "AFTER", time_sglang)],
        "parts": [(REPLAY, "BEFORE", time_sglang_step)],
        "sharing": [(REPLAY, "BEFORE", time_sharing)],
        "gauge": [(weights, "AFTER", gauges.attach), (MEMORY_USAGE, "AFTER", gauges.report)],
    }
    for name in os.environ.get("BENCH_SHIM", "").split():
        if name == "host":
            stop_full_collections()
        for target, when, hook in hooks[name]:
            HookRegistry.register(target, hook, HookType[when])


def register_in_vllm() -> None:
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    wanted, load = os.environ.get("BENCH_SHIM", "").split(), DummyModelLoader.load_weights

    def load_seeded(loader: Any, model: torch.nn.Module, *rest: Any) -> None:
        load(loader, model, *rest)
        seed(None, model)
        # V4 derives these as it reads a checkpoint, and dummy weights skip that.
        getattr(model.model, "finalize_mhc_broadcast_weights", lambda: None)()
        for impl in (getattr(layer, "impl", None) for layer in model.modules()):
            if "exact" in wanted and getattr(impl, "is_sparse", False):
                impl.forward_mqa = partial(attend_exactly, impl, impl.forward_mqa)

    if "seed" in wanted:
        DummyModelLoader.load_weights = load_seeded
    if "break" in wanted:
        from sglang_wavefill.ops.dense.decoder import DenseDecoder
        from sglang_wavefill.ops.sparse.decoder import SparseDecoder

        SparseDecoder.run = before(SparseDecoder.run, skip_keys)
        DenseDecoder.run = before(DenseDecoder.run, misread_keys)
    if "invert" in wanted:
        from sglang_wavefill.ops.indexer.scorer import IndexerScorer

        score = IndexerScorer.run
        IndexerScorer.run = lambda *arguments, **options: invert(score(*arguments, **options))
    if "host" in wanted:
        time_vllm()
    if "parts" in wanted:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        GPUModelRunner._model_forward = before(GPUModelRunner._model_forward, time_vllm_step)


def before(function: Any, hook: Any) -> Any:
    def hooked(*arguments: Any, **given: Any) -> Any:
        changed, options = hook(*arguments, **given)
        return function(*changed, **options)

    return hooked


def attend_exactly(
    impl: Any, stock: Any, q: Any, pages: torch.Tensor, metadata: Any, layer: Any
) -> Any:
    """Stand in for vLLM's DSA decode, whose top-k lists hold positions and not yet slots."""
    if not torch.cuda.is_current_stream_capturing():
        return stock(q, pages, metadata, layer)
    q = torch.cat(q, 2) if isinstance(q, tuple) else q
    positions, size = impl.topk_indices_buffer[: len(q)].long(), metadata.block_size
    table = metadata.block_table[metadata.req_id_per_token[: len(q)]]
    slots = table.gather(1, positions.clamp_min(0) // size) * size + positions % size
    out = on_fp8_rows(
        None, None, q_all=q, kv_cache=pages.flatten(0, 1), sm_scale=impl.scale,
        page_table_1=slots.masked_fill(positions < 0, -1), v_head_dim=impl.kv_lora_rank,
    )  # fmt: skip
    return out[:, 0], None


def widen_window(_: None, backend: Any, *__: Any, **___: Any) -> None:
    backend.sliding_window_size += 1
    print("shim: window", flush=True)


def pad(_: None, model: torch.nn.Module) -> None:
    """Switch on the engine's padding of q. The layers are built, so nothing else changes."""
    layers = [module for module in model.modules() if hasattr(module, "attn_sink")]
    for layer in layers:
        layer.attn_tp_size = 4
    print(f"shim: pad {len(layers)} layers", flush=True)


def unpad(layer: Any, *, forward_batch: Any, **_: Any) -> None:
    """Switch the padding off for decode. Prefill keeps it, as FlashMLA takes 64 or 128 heads."""
    layer.attn_tp_size = 1 if forward_batch.forward_mode.is_decode() else 4


@torch.no_grad()
def seed(_: None, model: torch.nn.Module) -> None:
    """Draw weights so that each matrix keeps its input's variance, and norms have gains near 1."""
    parameters = dict(model.named_parameters())
    norm_gains = GEMMA_NORM_GAINS if "Gemma4" in type(model).__name__ else NORM_GAINS
    for name, parameter in parameters.items():
        if not parameter.is_floating_point():  # These are look-up tables.
            continue
        if parameter.ndim == 0:  # These are KV scales.
            parameter.fill_(1)
            continue
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(parameter.shape, generator=generator, device=parameter.device).float()
        if name.endswith("_scale_inv"):
            fan_in = parameters[name.removesuffix("_scale_inv")].shape[-1]
            values.fill_(1 / (FP8_WEIGHT_STD * fan_in**0.5)).log2_().round_().exp2_()
        elif parameter.element_size() == 1:
            values = (values * FP8_WEIGHT_STD).clamp(-448, 448)
        elif "norm" in name:
            values = (1 + 0.1 * values) * gain_of(name, norm_gains)
        elif parameter.ndim > 1 and "embed" not in name:
            values *= gain_of(name, PROJECTION_GAINS) / parameter.shape[-1] ** 0.5
        elif "hc_" in name or "bias" in name:
            values *= 0.1
        parameter.copy_(values)
        del values  # An embedding's are gigabytes, and several servers load at once.
    print(f"shim: seed {len(parameters)} parameters", flush=True)


def gain_of(name: str, gains: dict[str, float]) -> float:
    return next((gain for end, gain in gains.items() if name.endswith(end)), 1)


def skip_keys(decoder: Any, meta: Any, q: Any, caches: Any, **options: Any) -> Any:
    """Strike keys out of the sparse lists, whose lengths the schedule has already fixed."""
    first, *extra = caches
    position = torch.arange(first.width, device=q.device)
    # For DSA, rounding alone changes more than a few dozen of the top 2,048.
    newest, odd = position >= first.lengths[:, None] - BROKEN_KEYS, position % 2 == 1
    indices = first.indices.masked_fill(newest if first.layout == "v4" else odd, -1)
    return (decoder, meta, q, [replace(first, indices=indices), *extra]), options


def misread_keys(decoder: Any, meta: Any, *rest: Any, **options: Any) -> Any:
    """Replace each dense list's newest keys with its oldest, since its length is already fixed."""
    indptr, indices, _ = meta.buffers
    starts, ends = indptr[:-1, None].long(), indptr[1:, None].long()
    newest = torch.maximum(starts, ends - 1 - torch.arange(BROKEN_KEYS, device=ends.device))
    buffers = meta.buffers._replace(kv_indices=indices.index_put((newest,), indices[starts]))
    return (decoder, meta._replace(buffers=buffers), *rest), options


def invert(logits: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return logits.neg_()


def audit(
    ours: Any, backend: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *a: Any, **o: Any
) -> Any:
    """Run stock's decode after ours, outside graphs, and print their difference.

    Stock stores the new token again, so a token that we had put elsewhere would show too.
    """
    from sglang_wavefill.ops.common.selftest import relative_error

    result = ours(backend, q, k, v, layer, batch, *a, **o)
    if len(q) > backend._metadata_builder._max_graph_batch:
        stock = type(backend).__bases__[1]
        stock.init_forward_metadata(backend, batch)
        theirs = stock.forward_decode(backend, q, k, v, layer, batch, *a, **o).view_as(result)
        print(
            f"audited layer {layer.layer_id} {relative_error(result, theirs.double())}", flush=True
        )
    return result


class Gauges:
    """The counts and memory figures that only the scheduler's own process can see."""

    def __init__(self) -> None:
        self.compiles: Counter[str] = Counter()
        self.multi_stream_calls = 0

    def attach(self, _: None, model: torch.nn.Module) -> None:
        """Start counting compiles and multi-stream calls.

        The weights load before any backend is built, so no compile of ours is missed.
        """
        triton.knobs.compilation.listener = self._count_compile
        # Patch instances, as the model's module reads switches on import and cannot load sooner.
        # The fused block would refuse a patch of the method that opens the streams.
        for layer in model.modules():
            if store := getattr(layer, "_compute_kv_to_cache", None):
                layer._compute_kv_to_cache = partial(self._count_call, layer, store)

    def report(self, usage: dict[str, Any], **_: Any) -> None:
        gc.collect()  # Tensors in dead cycles are not growth.
        usage["gauges"] = {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "scheduler_rss": psutil.Process().memory_info().rss,
            "compiles": dict(self.compiles),
            "multi_stream_calls": self.multi_stream_calls,
        }

    def _count_compile(self, *, src: Any, **_: Any) -> None:
        """Count a compile, or a load from Triton's cache, which would otherwise hide a late one."""
        self.compiles[f"{getattr(src, 'fn', src).__module__}.{src.name}"] += 1

    def _count_call(self, layer: Any, store: Any, *arguments: Any, **options: Any) -> Any:
        self.multi_stream_calls += torch.cuda.current_stream() in (layer.alt_streams or ())
        return store(*arguments, **options)
