"""The stock indexer kernels, each called as an engine calls it. Their schedules are not timed."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.ops.indexer.params import PAGE_KEYS, IndexerParams
from sglang_wavefill.race.base import EngineName
from sglang_wavefill.race.indexer import TOGETHER

# Given a step's inputs, a baseline returns the call that each layer makes on its pages.
Score = Callable[[Tensor], Tensor]


def deepgemm(step: IndexerParams) -> Score:
    module, lengths = import_module("deep_gemm"), step.lengths[:, None]
    module.set_pdl(True)
    schedule = module.get_paged_mqa_logits_metadata(lengths, PAGE_KEYS.value, module.get_num_sms())
    return _bind(module.fp8_paged_mqa_logits, step, lengths, schedule)


def tilelang(step: IndexerParams) -> Score:
    kernel = import_module(f"{OPS}.dsa.tilelang_kernel").tilelang_fp8_paged_mqa_logits
    return _bind(kernel, step, step.lengths, None)


def vllm_deepgemm(step: IndexerParams, together: bool = False) -> Score:
    """Bind vLLM's own build of DeepGEMM. Unless `together`, each token is a request of its own."""
    module, tokens = import_module("vllm.utils.deep_gemm"), step.tokens if together else 1
    q, lengths = step.q.unflatten(0, (-1, tokens)), step.lengths.view(-1, tokens)
    page_table = step.page_table.repeat_interleave(step.tokens // tokens, 0)
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    schedule = module.get_paged_mqa_logits_metadata(lengths, PAGE_KEYS.value, sms)
    kernel = partial(module.fp8_fp4_paged_mqa_logits, max_model_len=step.max_keys)
    if "clean_logits" in inspect.signature(kernel).parameters:  # Only 0.26 has it.
        kernel = partial(kernel, clean_logits=False)
    rest = (step.weights, lengths, page_table, schedule)
    return lambda pages: kernel((q, None), _by_key(pages), *rest)


BASELINES: dict[EngineName, dict[str, Callable[[IndexerParams], Score]]] = {
    "sglang": {"deepgemm": deepgemm, "tilelang": tilelang},
    "vllm": {"deepgemm": vllm_deepgemm, TOGETHER: partial(vllm_deepgemm, together=True)},
}


def _bind(
    kernel: Callable[..., Tensor], step: IndexerParams, lengths: Tensor, schedule: Tensor | None
) -> Score:
    """Bind one of SGLang's kernels to a step, with each draft token as a request of its own."""
    page_table = step.page_table.repeat_interleave(step.tokens, 0)
    rest = (step.weights, lengths, page_table, schedule, step.max_keys, False)
    return lambda pages: kernel(step.q[:, None], _by_key(pages), *rest)


def _by_key(pages: Tensor) -> Tensor:
    return pages.view(len(pages), PAGE_KEYS.value, 1, -1)
