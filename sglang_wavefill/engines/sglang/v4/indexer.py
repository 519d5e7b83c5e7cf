"""Where V4's indexer scores its keys: TileLang on sm120 and DeepGEMM on sm90, by default."""

from importlib import import_module
from typing import Any

from sglang.srt.environ import envs
from torch import Tensor

from ....errors import Unsupported
from ....planner.layers import V4_INDEX_RATIO
from ..sparse.indexers import indexer_of, require_plain_indexer
from ..sparse.scoring import CallSite, Operands

TILELANG = "sglang.kernels.ops.attention.dsa.tilelang_kernel", "tilelang_fp8_paged_mqa_logits"
DEEPGEMM = "deep_gemm", "fp8_paged_mqa_logits"


def find_indexer(stock: Any, runner: Any) -> CallSite:
    tilelang = envs.SGLANG_OPT_USE_TILELANG_INDEXER.get()
    pytorch = envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() and not tilelang
    require_plain_indexer(fp4=stock.enable_deepseek_v4_fp4_indexer, pytorch=pytorch)
    indexer = indexer_of(runner.model_config.hf_text_config.index_n_heads, V4_INDEX_RATIO)
    module, name = TILELANG if tilelang else DEEPGEMM
    return CallSite(import_module(module), name, _operands, indexer)


def _operands(
    q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor, page_table: Tensor,
    _schedule: Any, columns: int, clean_logits: bool,
) -> Operands:  # fmt: skip
    if clean_logits:
        raise Unsupported("it asks for the columns past each length to be masked")
    return Operands(q.squeeze(1), pages, weights, lengths, page_table, columns)
