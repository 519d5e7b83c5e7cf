"""Records what an engine's backend and a race's baseline each hand to the same kernel."""

import inspect
from dataclasses import replace

import torch

from sglang_wavefill.bench.dense.mixes import parse_mix
from sglang_wavefill.bench.dense.race import BASELINES
from sglang_wavefill.bench.dense.step import random_step

CACHES = {"k_cache", "v_cache", "k_buffer", "v_buffer", "kv_cache", "ckv", "kpe", "k", "v"}
COUNTS = {
    "cache_seqlens", "seqused_k", "seq_lens", "b_seq_len", "cu_seqlens_q", "qo_indptr", "kv_indptr",
    "kv_len_arr", "last_page_len", "mask_indptr", "num_kv_splits", "window_kv_offsets", "mask",
}  # fmt: skip


def described(name, value, batch):
    """Leaves out the first axis, along which an engine's pools and graph buffers are longer."""
    if isinstance(value, tuple | list):
        return [described(name, each, batch) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if name in COUNTS:
        return value.dtype, value[: batch + name.endswith(("indptr", "_q"))].tolist()
    strides = [step for step, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return value.dtype, list(value.shape[1:]), strides if name in CACHES else None


class Leaves:
    """Stands in for kernels. `take` returns each one's last call, by its parameters' names."""

    def __init__(self, batch):
        self._batch, self._calls = batch, {}

    def kernel(self, name, like=lambda **options: None, result=None):
        """`like` gives the signature. If `result` is a function, it gets the call's arguments."""
        signature = inspect.signature(like)

        def call(*arguments, **options):
            bound = signature.bind(*arguments, **options)
            bound.apply_defaults()
            given = dict(bound.arguments)
            for rest in ("options", "kwargs"):
                given |= given.pop(rest, {})
            self._calls[name] = given
            return result(given) if callable(result) else result

        return call

    def take(self):
        calls, self._calls = self._calls, {}
        return {
            kernel: {name: described(name, value, self._batch) for name, value in given.items()}
            for kernel, given in calls.items()
        }


def baseline_on(race, lengths):
    """Returns a step of these lengths for the race, and its stock kernel's call."""
    mix = parse_mix("+".join(map(str, lengths)))
    step = random_step(race.spec, race.serving, race.engine, mix, torch.device("cpu"))
    step = replace(step, caches=step.caches[:1])
    return step, BASELINES[race.engine][race.stock](step)


def assert_same_calls(engines, ours, ignoring=()):
    """An argument that one side leaves out may be `None`, `False` or 0 on the other."""
    assert engines.keys() == ours.keys() and ours
    differences = {
        (kernel, name): (engines[kernel].get(name), ours[kernel].get(name))
        for kernel in ours
        for name in {*engines[kernel], *ours[kernel]} - {*ignoring}
        if (engines[kernel].get(name) or None) != (ours[kernel].get(name) or None)
    }
    assert not differences, "\n".join(f"{key}: {pair}" for key, pair in differences.items())


def flashinfer_wrappers(leaves):
    """Returns FlashInfer's three wrapper classes by name, which only record."""

    def new(workspace, kv_layout="NHD", **options): ...
    def decode(kv_indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
               **options): ...  # fmt: skip
    def prefill(qo_indptr, kv_indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim,
                page_size, **options): ...  # fmt: skip
    def mla(qo_indptr, kv_indptr, indices, kv_len_arr, heads, rank, rope, page_size, causal,
            sm_scale, q_data_type, kv_data_type, **options): ...  # fmt: skip
    def run(q, kv_cache, **options): ...
    def run_mla(q, q_rope, ckv, kpe, **options): ...

    def wrapper(plan_like, run_like):
        class Wrapper:
            """A backend builds several, so only the one that runs is recorded."""

            def __init__(self, *arguments, **options):
                self._built = arguments, options
                self.is_cuda_graph_enabled = options.get("use_cuda_graph", False)
                self._paged_kv_indices_buf = options.get("paged_kv_indices_buffer")
                self._custom_mask_buf = options.get("custom_mask_buf")

            def plan(self, *arguments, **options):
                self._planned, self._sm_scale = (arguments, options), options.get("sm_scale")
                self._window_left = options.get("window_left", -1)
                self._logits_soft_cap = options.get("logits_soft_cap") or 0.0

            def run(self, *arguments, **options):
                # The plan fills the buffers, so only their presence and dtypes count.
                settings = {name: getattr(x, "dtype", x) for name, x in self._built[1].items()}
                leaves.kernel("new", new)(*self._built[0], **settings)
                leaves.kernel("plan", plan_like)(*self._planned[0], **self._planned[1])
                return leaves.kernel("run", run_like, lambda given: given["q"].contiguous())(
                    *arguments, **options
                )

            def begin_forward(self, *arguments, data_type=None, non_blocking=True, **options):
                self.plan(*arguments, **{"kv_data_type": data_type} | options)

            def forward(self, q, kv_cache, k_scale, v_scale, **options):
                """The older call, which takes some of the plan's options."""
                assert {k_scale, v_scale} <= {None, 1.0}
                self._planned[1].update(options)
                return self.run(q, kv_cache)

        return Wrapper

    return {
        "BatchDecodeWithPagedKVCacheWrapper": wrapper(decode, run),
        "BatchPrefillWithPagedKVCacheWrapper": wrapper(prefill, run),
        "BatchMLAPagedAttentionWrapper": wrapper(mla, run_mla),
    }


def allocate_on_the_cpu(monkeypatch):
    """FlashInfer's backends name "cuda" outright, and pin memory."""

    def on_the_cpu(make):
        here = {"device": "cpu", "pin_memory": False}
        return lambda *arguments, **options: make(*arguments, **options | here)

    for name in ("zeros", "empty", "ones", "arange", "full", "zeros_like", "empty_like"):
        monkeypatch.setattr(torch, name, on_the_cpu(getattr(torch, name)))
