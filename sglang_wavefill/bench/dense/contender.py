"""Our side of a dense race, called as a server calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.ops.dense.decoder import DenseDecoder, DenseMetadata, allocate_buffers
from sglang_wavefill.ops.dense.plan import DensePlan

from .step import Attend, Cache, Step


def preparation(decoder: DenseDecoder, step: Step, plan: DensePlan) -> Callable[[], DenseMetadata]:
    """Return the call that packs and schedules the step, in buffers of its own."""
    keys = sum(map(step.spec.keys_at, step.contexts))
    return partial(
        decoder.prepare, plan, block_table=step.table, seq_lens=step.lengths,
        cache=step.caches[0].k,
        buffers=allocate_buffers(step.spec, step.batch, max(step.contexts), decoder.device, keys),
    )  # fmt: skip


def ours(decoder: DenseDecoder, step: Step, plan: DensePlan) -> Attend:
    """Prepare the step, and return each layer's call."""
    meta, serving, out = preparation(decoder, step, plan)(), step.serving, step.new_out()
    lse = out.new_empty(out.shape[:2], dtype=torch.float32) if serving.lse else None
    scale: Any = step.unscaled if serving.live_scales else 1.0

    def attend(cache: Cache) -> Tensor:
        # A q that was narrowed for stock must be widened, and its scale moved to the keys.
        decoder.run(
            meta, step.q.to(step.dtype), cache.k, None if step.spec.mla else cache.v,
            sm_scale=step.scale, logit_cap=step.cap, sinks=step.sinks, out=out, lse=lse,
            k_scale=scale * scale if serving.narrow_q else scale, v_scale=scale,
        )  # fmt: skip
        return out

    return attend
