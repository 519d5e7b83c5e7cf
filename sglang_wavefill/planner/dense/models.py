"""The attention shapes of dense models, as their `config.json` gives them."""

from typing import Annotated

from pydantic import BaseModel, Field

from ...errors import BadInput
from ..layers import MAX_CONTEXT
from .layers import DenseLayer

Size = Annotated[int, Field(ge=1, le=MAX_CONTEXT)]
# These alternate window and full layers without saying so in older configs.
ALTERNATING = ("gemma2", "gemma3", "gemma3_text", "cohere2")
# What Gemma 3's configs leave out.
GEMMA3_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}


class DenseModel(BaseModel, frozen=True):
    """The fields that decide a plan. A server reads its own layers instead."""

    model_type: str
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    hidden_size: Size | None = None
    head_dim: Annotated[int, Field(ge=0)] | None = None
    v_head_dim: Size | None = None
    kv_lora_rank: Size | None = None
    qk_rope_head_dim: Annotated[int, Field(ge=0)] = 64
    index_topk: Size | None = None
    sliding_window: Annotated[int, Field(ge=0, le=MAX_CONTEXT)] | None = None
    use_sliding_window: bool = True
    layer_types: frozenset[str] | None = None
    max_position_embeddings: Size = 131_072

    def layers(self, tp: int = 1, fp8: bool = False) -> list[DenseLayer]:
        """One of each kind, as a rank sees it when `tp` ranks share the heads."""
        if self.index_topk:
            raise BadInput(f"--model: {self.model_type} has sparse attention that is not served")
        heads, left_over = divmod(self.num_attention_heads, tp)
        if left_over:
            raise BadInput(f"--tp {tp} does not divide {self.num_attention_heads} heads")
        try:
            if rank := self.kv_lora_rank:
                return [DenseLayer(heads, 1, rank + self.qk_rope_head_dim, rank, True, fp8)]
            kv_heads = max((self.num_key_value_heads or self.num_attention_heads) // tp, 1)
            dim = self.head_dim or (self.hidden_size or 0) // self.num_attention_heads
            if not dim:
                raise ValueError("its config has neither head_dim nor hidden_size")
            shape = heads, kv_heads, dim, self.v_head_dim or dim
            return [DenseLayer(*shape, fp8=fp8, window=window) for window in self._windows()]
        except ValueError as error:
            raise BadInput(f"--model: {error}") from None

    def _windows(self) -> list[int]:
        if not (self.sliding_window and self.use_sliding_window):
            return [0]
        if self.layer_types is None:
            return [0, self.sliding_window][self.model_type not in ALTERNATING :]
        windows = {"full_attention": 0, "sliding_attention": self.sliding_window}
        return [window for name, window in windows.items() if name in self.layer_types] or [0]


def _gqa(family: str, heads: int, kv_heads: int, dim: int, window: int = 0) -> DenseModel:
    return DenseModel(
        model_type=family, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=dim,
        sliding_window=window, layer_types=frozenset({"full_attention", "sliding_attention"}),
    )  # fmt: skip


DENSE_MODELS = {
    "llama-2-7b": _gqa("llama", 32, 32, 128),
    "llama-3-8b": _gqa("llama", 32, 8, 128),
    "llama-3-70b": _gqa("llama", 64, 8, 128),
    "qwen2.5-7b": _gqa("qwen2", 28, 4, 128),
    "qwen3-235b": _gqa("qwen3_moe", 64, 4, 128),
    "gemma-3-12b": _gqa("gemma3", 16, 8, 256, window=1_024),
    "gpt-oss-120b": _gqa("gpt_oss", 64, 8, 64, window=128),
    "deepseek-v2-lite": DenseModel(
        model_type="deepseek_v2", num_attention_heads=16, kv_lora_rank=512
    ),
    "deepseek-v3": DenseModel(model_type="deepseek_v3", num_attention_heads=128, kv_lora_rank=512),
}
