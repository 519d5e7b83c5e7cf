"""Runs the start-up check of a race's kernel, as a server would, with no engine installed."""

from typing import NamedTuple

import torch

from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.plan import Spec

from .racing import RaceBench
from .sparse.measure import build_decoder


class Checked(NamedTuple):
    kernel: str
    """It is `tuned`, or `plain` if that one failed and the portable one passed."""
    error: float


def check_kernel(spec: Spec, bench: RaceBench) -> Checked | None:
    """Check a spec's kernel against float64, or raise `Unsupported`.

    It returns `None` for sharing and the block, which their layer's check or their race covers.
    """
    operation: SparseDecoder | IndexerScorer | DenseDecoder
    match spec:
        case SparseSpec():
            operation = build_decoder(bench, spec.heads, spec.layout, bench.as_sm120)
        case IndexerSpec():
            operation = IndexerScorer(spec, bench.device, gpu=bench.gpu)
            operation.check_every_plan()
        case DenseSpec():
            operation = DenseDecoder(spec, bench.device, gpu=bench.gpu)
            cache_dtype = torch.float8_e4m3fn if spec.fp8 else torch.bfloat16
            operation.check([KernelKey(spec, torch.bfloat16, cache_dtype)])
        case _:
            return None
    return Checked("tuned" if operation.use_gluon else "plain", operation.checked_error)
