"""SGLang's dense KV pools, through the calls that all supported releases have."""

from typing import Any

from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from ....decode.dense.arguments import FP8S
from ....errors import Unsupported


class Pool:
    """Raises `Unsupported` unless each layer's cache is plain `[slots, heads, dim]` rows."""

    def __init__(self, pool: Any) -> None:
        # By exact type: nearly every other layout is a subclass of one of these.
        leaves = [pool]
        if type(pool) is SWAKVPool:
            leaves = [pool.full_kv_pool, pool.swa_kv_pool]
        elif type(pool) is HybridLinearKVPool:
            leaves = [pool.full_kv_pool]
        self.mla = [*map(type, leaves)] == [MLATokenToKVPool]
        for leaf in () if self.mla else leaves:
            if type(leaf) is not MHATokenToKVPool:
                raise Unsupported(f"the KV cache is a {type(leaf).__name__}, which we do not read")
            if leaf.is_quantized_kv_cache:
                raise Unsupported("the KV cache is block-quantised, as FP4 is")
            if leaf.kv_cache_layout != "nhd":
                raise Unsupported(f"the KV cache layout is {leaf.kv_cache_layout}, not nhd")
        self._pool = pool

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

    def scales(self, layer: Any, cache: Tensor) -> tuple[float, float]:
        """What the pool divided keys and values by. It does so only as it narrows them to FP8."""
        if cache.dtype not in FP8S or layer.k_scale is None:
            return 1.0, 1.0
        scales = layer.k_scale_float or layer.k_scale, layer.v_scale_float or layer.v_scale
        if not all(isinstance(scale, float) for scale in scales):
            raise Unsupported("the FP8 cache's scales are not one number for each layer")
        if self.mla and scales[0] != 1:
            raise Unsupported("SGLang's prefill backends disagree on how to scale an FP8 MLA cache")
        return (1.0, 1.0) if self.mla else scales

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
