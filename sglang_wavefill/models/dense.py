"""The attention shapes of dense models, as their `config.json` gives them."""

from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.plan import MAX_CONTEXT, heads_per_rank

Size = Annotated[int, Field(ge=1, le=MAX_CONTEXT)]
SizeOrZero = Annotated[int, Field(ge=0, le=MAX_CONTEXT)]
KV_HEADS_NAMES = AliasChoices(
    "num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups"
)


def _gemma4_global_shape(config: dict[str, Any]) -> dict[str, Any]:
    """Return the full layers' shape, which newer Transformers saves for each of those layers."""
    by_layer = config.get("per_layer_config")
    for shape in by_layer.values() if isinstance(by_layer, dict) else ():
        if isinstance(shape, dict) and shape.get("head_dim") not in (None, config.get("head_dim")):
            return {
                "global_head_dim": shape["head_dim"],
                "num_global_key_value_heads": shape.get("num_key_value_heads"),
            }
    return {}


class LayerKinds(NamedTuple):
    """A dense model's kinds of attention layer, as one rank sees them."""

    specs: list[DenseSpec]
    """Those that our kernels take."""
    lacking: dict[str, str]
    """What our kernels lack for each of the others, by its name."""


class DenseModel(BaseModel, frozen=True):
    """The fields of a dense `config.json` that decide a plan. A server reads its layers instead."""

    model_type: str
    num_attention_heads: Size
    num_key_value_heads: Annotated[Size | None, Field(validation_alias=KV_HEADS_NAMES)] = None
    hidden_size: Size | None = None
    head_dim: SizeOrZero | None = None
    v_head_dim: Size | None = None
    kv_lora_rank: Size | None = None
    qk_rope_head_dim: SizeOrZero = 64
    index_topk: Size | None = None
    sliding_window: SizeOrZero | None = None
    use_sliding_window: bool = True
    layer_types: frozenset[str] | None = None
    attention_chunk_size: SizeOrZero | None = None
    # These are set where window layers, or full ones, have a shape of their own.
    swa_num_key_value_heads: Size | None = None
    swa_head_dim: Size | None = None
    swa_v_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    global_head_dim: Size | None = None
    # These ask for attention that our kernels lack.
    attn_temperature_len: int | None = None
    cross_attention_layers: Annotated[bool, BeforeValidator(bool)] = False
    sparse_attention_config: Annotated[bool, BeforeValidator(bool)] = False

    @model_validator(mode="before")
    @classmethod
    def _normalise_fields(cls, config: dict[str, Any]) -> dict[str, Any]:
        if str(config.get("model_type")).startswith("gemma4"):
            config = _gemma4_global_shape(config) | config
        if config.get("multi_query") and not config.get("new_decoder_architecture"):  # Falcon.
            config = config | {"num_key_value_heads": 1}
        return config

    def specs(self, tp: int = 1, fp8: bool = False, tokens: int = 1) -> list[DenseSpec]:
        """Return a spec for each layer kind that our kernels take."""
        return self.kinds(tp, fp8, tokens).specs

    def kinds(self, tp: int = 1, fp8: bool = False, tokens: int = 1) -> LayerKinds:
        """Return the layer kinds when `tp` ranks share the heads, or raise if we take none."""
        self.require_plain_attention()
        heads, kinds = heads_per_rank(self.num_attention_heads, tp), LayerKinds([], {})
        mla = bool(self.kv_lora_rank)
        for window in [0] if mla else self._windows():
            kv_heads, dim, v_dim = self._cache_shape(tp, window)
            try:
                kinds.specs.append(DenseSpec(heads, kv_heads, dim, v_dim, mla, fp8, window, tokens))
            except ValueError as error:
                kinds.lacking["window" if window else "full"] = str(error)
        if not kinds.specs:
            raise BadInput(f"--model at --tp {tp}: {next(iter(kinds.lacking.values()))}")
        if self.attention_chunk_size and self.model_type.startswith("llama4"):
            kinds.lacking["chunked"] = "the model has layers with chunked local attention"
        if self.sparse_attention_config or self.model_type.startswith("minimax_m3"):
            kinds.lacking["sparse"] = "the model has layers with block-sparse attention"
        return kinds

    def require_plain_attention(self) -> None:
        """Raise `BadInput` if the config asks every layer for something that our kernels lack."""
        if self.index_topk:
            raise BadInput(f"--model: {self.model_type} has sparse attention that is not served")
        if (self.attn_temperature_len or 0) > 0:
            raise BadInput("--model: its layers have a temperature that modifies their scores")
        if self.cross_attention_layers:
            raise BadInput("--model: an encoder-decoder model is not served")

    def _cache_shape(self, tp: int, window: int) -> tuple[int, int, int]:
        """Return a rank's KV heads, and the widths of its keys and values, in one kind of layer."""
        if rank := self.kv_lora_rank:
            return 1, rank + self.qk_rope_head_dim, rank
        kv_heads, dim, v_dim = self.num_global_key_value_heads, self.global_head_dim, None
        if window:
            kv_heads, dim, v_dim = (
                self.swa_num_key_value_heads,
                self.swa_head_dim,
                self.swa_v_head_dim,
            )
        kv_heads = kv_heads or self.num_key_value_heads or self.num_attention_heads
        if kv_heads % tp and tp % kv_heads:
            raise BadInput(
                f"--model at --tp {tp}: the ranks cannot share {kv_heads} KV heads evenly"
            )
        if not (dim := dim or self.head_dim or (self.hidden_size or 0) // self.num_attention_heads):
            raise BadInput(f"--model at --tp {tp}: its config has neither head_dim nor hidden_size")
        return max(kv_heads // tp, 1), dim, v_dim or self.v_head_dim or dim

    def _windows(self) -> list[int]:
        """Return the window of each layer kind in tokens, with 0 for full attention."""
        if not (self.sliding_window and self.use_sliding_window):
            return [0]
        windows = {"full_attention": 0, "sliding_attention": self.sliding_window}
        if self.layer_types is not None:
            return [window for name, window in windows.items() if name in self.layer_types] or [0]
        if self.swa_num_key_value_heads:
            return [*windows.values()]
        return [self.sliding_window]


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
