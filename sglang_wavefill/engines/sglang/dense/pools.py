"""SGLang's dense KV pools, through the calls that all supported releases have."""

from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from ....decode.dense.arguments import FP8S
from ....errors import Unsupported


class Scales(NamedTuple):
    keys: float = 1.0
    values: float = 1.0
    live: tuple[Tensor, Tensor] | None = None


class Pool:
    """Raises `Unsupported` unless each layer's cache is plain `[slots, heads, dim]` rows."""

    def __init__(self, pool: Any) -> None:
        # By exact type: nearly every other layout is a subclass of one of these.
        leaves = [pool]
        if type(pool) is SWAKVPool:
            leaves = [pool.full_kv_pool, pool.swa_kv_pool]
        elif type(pool) is HybridLinearKVPool:
            leaves = [pool.full_kv_pool]
        self.mla = len(leaves) == 1 and type(leaves[0]) is MLATokenToKVPool
        if not self.mla:
            for leaf in leaves:
                _require_plain_rows(leaf)
        self._pool = pool

    def has_keys(self, layer: Any) -> bool:
        """Some models build their linear layers from the attention class too."""
        pool = self._pool
        hybrid = type(pool) is HybridLinearKVPool
        return not hybrid or layer.layer_id in pool.full_attention_layer_id_mapping

    def keys(self, layer: Any) -> Tensor:
        """Ask on every call: it waits for a layer that is still loading from the host."""
        return self._pool.get_key_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def values(self, layer: Any) -> Tensor:
        return self._pool.get_value_buffer(layer.layer_id)  # type: ignore[no-any-return]

    def has_own_slots(self, layer: Any) -> bool:
        """Whether the layer is in the smaller window pool. Not every window layer is."""
        return type(self._pool) is SWAKVPool and self._pool.layers_mapping[layer.layer_id][1]

    @property
    def window_slots(self) -> Tensor:
        """The window pool's slot for each of the full pool's."""
        return self._pool.full_to_swa_index_mapping  # type: ignore[no-any-return]

    def scales(self, layer: Any, cache: Tensor) -> Scales:
        """What the pool divides keys and values by. It does so only as it narrows MHA to FP8."""
        if self.mla or cache.dtype not in FP8S or layer.k_scale is None:
            return Scales()
        scales = layer.k_scale, layer.v_scale
        if all(isinstance(scale, float) for scale in scales):
            return Scales(*scales)
        if all(_is_one_float(scale, cache) for scale in scales):
            return Scales(live=scales)  # A weight update rewrites them, under existing graphs.
        raise Unsupported("the FP8 cache's scales are not one float32 for each layer")

    def store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor, k_rope: Tensor | None) -> None:
        """`slots` are the window pool's if the layer has its own."""
        pool = self._pool
        if k_rope is not None:
            pool.set_mla_kv_buffer(layer, slots, k, k_rope)
        elif self.mla:
            pool.set_kv_buffer(layer, slots, k, v)
        elif self.has_own_slots(layer):
            index = pool.layers_mapping[layer.layer_id][0]
            pool.swa_kv_pool.set_kv_buffer(
                None, slots, k, v, layer.k_scale, layer.v_scale, layer_id_override=index
            )
        else:
            pool.set_kv_buffer(layer, slots, k, v, layer.k_scale, layer.v_scale)


def _require_plain_rows(pool: Any) -> None:
    if type(pool) is not MHATokenToKVPool:
        raise Unsupported(f"the KV cache is a {type(pool).__name__}, which we do not read")
    if pool.is_quantized_kv_cache:
        raise Unsupported("the KV cache is block-quantised, as FP4 is")
    if pool.kv_cache_layout != "nhd":
        raise Unsupported(f"the KV cache layout is {pool.kv_cache_layout}, not nhd")


def _is_one_float(scale: Any, cache: Tensor) -> bool:
    wanted = 1, torch.float32, cache.device
    return isinstance(scale, Tensor) and (scale.numel(), scale.dtype, scale.device) == wanted
