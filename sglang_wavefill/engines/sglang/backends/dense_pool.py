"""Reads and writes a dense model's KV cache through SGLang's pools."""

from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from sglang_wavefill.engines.sglang.support import require_plain_dsa_rows
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import Scale
from sglang_wavefill.ops.dense.params import FP8S


class KvPool:
    """One interface to SGLang's MHA, MLA, DSA, sliding-window and hybrid KV pools.

    Raises `Unsupported` unless each layer's cache is `[slots, heads, dim]` rows.
    """

    def __init__(self, pool: Any) -> None:
        # Types must match exactly, as nearly every other layout is a subclass of one of these.
        leaves = [pool]
        if type(pool) is SWAKVPool:
            leaves = [pool.full_kv_pool, pool.swa_kv_pool]
        elif type(pool) is HybridLinearKVPool:
            leaves = [pool.full_kv_pool]
        # On a dense backend SGLang skips DSA's indexer, so the model runs as plain MLA.
        self.dsa = type(pool) is DSATokenToKVPool
        self.mla = self.dsa or (len(leaves) == 1 and type(leaves[0]) is MLATokenToKVPool)
        if self.dsa:
            require_plain_dsa_rows(fp8=pool.dtype in FP8S)
        elif not self.mla:
            for leaf in leaves:
                _require_nhd_rows(leaf)
        self._pool = pool

    def has_keys(self, layer: Any) -> bool:
        """Return whether the layer has a KV cache.

        Some models build their linear layers from the attention class too.
        """
        pool = self._pool
        hybrid = type(pool) is HybridLinearKVPool
        return not hybrid or layer.layer_id in pool.full_attention_layer_id_mapping

    def keys(self, layer: Any) -> Tensor:
        """Return the layer's `[slots, kv heads, dim]` key cache.

        Ask on every call, because the pool waits for a layer that is still loading from the host.
        """
        return self._pool.get_key_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def values(self, layer: Any) -> Tensor:
        return self._pool.get_value_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def uses_swa_pool(self, layer: Any) -> bool:
        """Return whether the layer is in the smaller window pool. Not every window layer is."""
        return type(self._pool) is SWAKVPool and self._pool.layers_mapping[layer.layer_id][1]

    @property
    def window_slots(self) -> Tensor:
        """The window pool's slot for each of the full pool's."""
        return self._pool.full_to_swa_index_mapping  # type: ignore[no-any-return]

    def scales(self, layer: Any, cache: Tensor) -> tuple[Scale, Scale]:
        """Return what the pool divides keys and values by, as it narrows MHA's to FP8.

        Tensors stay tensors, because a weight update rewrites them under existing graphs.
        """
        if self.mla or cache.dtype not in FP8S or layer.k_scale is None:
            return 1.0, 1.0
        scales = layer.k_scale, layer.v_scale
        if all(isinstance(scale, float) for scale in scales):
            return scales
        if all(_is_one_float(scale, cache) for scale in scales):
            return scales
        raise Unsupported("the FP8 cache's scales are not one float32 for each layer")

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor, k_rope: Tensor | None) -> None:
        """Write the new keys and values to `slots`, which index the pool that holds the layer."""
        pool = self._pool
        if k_rope is not None:
            pool.set_mla_kv_buffer(layer, slots, k, k_rope)
        elif self.mla:
            pool.set_kv_buffer(layer, slots, k, v)
        elif self.uses_swa_pool(layer):
            index = pool.layers_mapping[layer.layer_id][0]
            pool.swa_kv_pool.set_kv_buffer(
                None, slots, k, v, layer.k_scale, layer.v_scale, layer_id_override=index
            )
        else:
            pool.set_kv_buffer(layer, slots, k, v, layer.k_scale, layer.v_scale)


def _require_nhd_rows(pool: Any) -> None:
    if type(pool) is not MHATokenToKVPool:
        raise Unsupported(f"the KV cache is a {type(pool).__name__}, which we do not read")
    if pool.is_quantized_kv_cache:
        raise Unsupported("the KV cache is block-quantised, as FP4 is")
    if pool.kv_cache_layout != "nhd":
        raise Unsupported(f"the KV cache layout is {pool.kv_cache_layout}, not nhd")


def _is_one_float(scale: Any, cache: Tensor) -> bool:
    wanted = 1, torch.float32, cache.device
    return isinstance(scale, Tensor) and (scale.numel(), scale.dtype, scale.device) == wanted
