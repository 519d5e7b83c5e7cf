"""vLLM's V4.1 attention layer, with our kernels in the steps that only decode or verify.

On sm90 and sm120 it has V4's rows and V4's `_forward_decode`. But a run of layers shares one
compressed cache and one indexer's choice of keys, and the next run may choose fewer. So each run
needs a schedule of its own.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.attention import DeepseekV4Attention
from vllm.models.deepseek_v41.common.ops import compute_global_topk_indices_and_lens

from sglang_wavefill.engines.common.block.start import start_block
from sglang_wavefill.engines.common.sparse import start_sparse
from sglang_wavefill.engines.vllm.support_sparse import keep_v41s_indexer
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.sparse.spec import LOW_RATIO_KINDS, TOKEN_BYTES
from sglang_wavefill.race.sparse import V41_WINDOW_PAGE
from sglang_wavefill.settings import Settings

from . import v4
from .installed import InstalledBackend

# These are the layers that we extend, with the stock kernel of each.
EXTENDED = {
    "DeepseekV41HopperAttention": "vllm_v41",
    "DeepseekV4FlashInferSM120Attention": "vllm_flashinfer",
}
# These are the page sizes of the window, C1 and C2. Other sizes use the same binaries.
CHECKED_PAGE_SIZES = (V41_WINDOW_PAGE, 64, 32)


@dataclass
class ChosenKeys:
    """The top-k that a run of layers shares. The first of them turns it into cache slots."""

    lists: tuple[Tensor, ...] = ()
    step: object = None
    last_layer: int = 0

    def for_layer(self, layer: Any, window: Any, extra: Any, rows: int) -> tuple[Tensor, ...]:
        """Return this pass's slots and lengths, as the same object for all of the run's layers."""
        # vLLM reuses the metadata objects of a recorded build, so they cannot tell steps apart.
        step, (_, layer_index, _) = get_forward_context(), layer.wavefill
        if step is not self.step or layer_index <= self.last_layer:
            chosen = v4.chosen_positions(layer, window, extra, rows)
            self.lists = compute_global_topk_indices_and_lens(*chosen)
        self.step, self.last_layer = step, layer_index
        return self.lists


class WavefillV41Attention(v4.WavefillV4Attention):
    """A mixin that runs a V4.1 layer's decode on our kernel."""

    wavefill_keys: ChosenKeys
    wavefill_replay: Any
    """vLLM's `DecoderReplayLayers`, or `None` if the model has none."""

    def _try_decode(
        self: Any, q: Tensor, pages: Any, window: Any, extra: Any, output: Tensor
    ) -> bool:
        # A trimmed prefill can pass for a decode, but its window then differs between layers.
        if self.wavefill_replay is not None and self.wavefill_replay.replay_batch is not None:
            return False
        rows, ratio, caches = len(q), self.compress_ratio, [v4.window_cache(self, window)]
        if ratio:  # Only its width counts, until the plan is known to be ours.
            caches.append(v4.paged_cache(pages, self.topk_indices_buffer, window.decode_swa_lens))
        if not (plan := v4.our_plan(self, ratio, caches, rows, window)):
            return False
        step = get_forward_context()
        if ratio:  # New lists get a new schedule, even within a step.
            step = self.wavefill_keys.for_layer(self, window, extra, rows)
            caches[1] = v4.paged_cache(pages, *step)
        v4.attend(self, plan, step, q, caches, output)
        return True


def install_v41(
    model: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend every V4.1 layer of `model` with our kernels, or raise `Unsupported`."""
    modules = v4.served_modules(model, config, DeepseekV4Attention, EXTENDED)
    ratios, replay = {module.compress_ratio for module in modules}, model.decoder_replay_layers
    if others := ratios - {0, *LOW_RATIO_KINDS}:
        raise Unsupported(f"V4.1 layers with compress ratio {sorted(others)} are not served")
    for module in modules:
        _require_v4s_rows(module)
    runs: dict[object, ChosenKeys] = defaultdict(ChosenKeys)
    keys = [runs[m.compress_ratio, m.kv_source_layer_id, m.index_source_layer_id] for m in modules]

    stock = EXTENDED[type(modules[0]).__name__]
    layers = v4.sparse_layers(modules[0], config, ratios, stock, CHECKED_PAGE_SIZES)
    attention, _, backend_info, _ = start_sparse(layers, keep_v41s_indexer, device, settings)
    block = start_block("vLLM", _keep_block, settings)
    v4.extend(modules, WavefillV41Attention, attention, settings)
    for module, shared in zip(modules, keys, strict=True):
        module.wavefill_keys, module.wavefill_replay = shared, replay
    return InstalledBackend(attention.decoder, replace(backend_info, block=block), modules)


def _require_v4s_rows(module: Any) -> None:
    """Raise `Unsupported` for V4.1's own rows, which vLLM also calls `fp8_ds_mla`."""
    for width in (module.swa_bytes_per_token, module.compressed_bytes_per_token):
        if width != TOKEN_BYTES["v4"]:
            raise Unsupported(f"the KV cache has rows of {width} bytes, not V4's packed FP8")


def _keep_block() -> NoReturn:
    raise Unsupported("its layers are V4.1's")
