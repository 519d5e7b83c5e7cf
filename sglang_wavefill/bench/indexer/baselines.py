"""The stock indexer kernels, each called as SGLang calls it. Their schedules are not timed."""

from collections.abc import Callable
from importlib import import_module

from torch import Tensor

from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.ops.indexer.params import PAGE_KEYS, IndexerParams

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


BASELINES: dict[str, Callable[[IndexerParams], Score]] = {
    "deepgemm": deepgemm,
    "tilelang": tilelang,
}


def _bind(
    kernel: Callable[..., Tensor], step: IndexerParams, lengths: Tensor, schedule: Tensor | None
) -> Score:
    """Bind a stock kernel to a step, with each draft token as a request of its own."""
    page_table = step.page_table.repeat_interleave(step.tokens, 0)
    rest = (step.weights, lengths, page_table, schedule, step.max_keys, False)
    return lambda pages: kernel(
        step.q[:, None], pages.view(len(pages), PAGE_KEYS.value, 1, -1), *rest
    )
