"""The attention shapes of DeepSeek-V4 and DSA models, as their `config.json` gives them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveInt

from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.block.spec import STREAMS, PieceSpec, v4_pieces
from sglang_wavefill.ops.indexer.spec import KEY_DIM, IndexerSpec
from sglang_wavefill.ops.sparse.spec import (
    LATENT_DIM,
    MAX_HEADS,
    ROPE_DIM,
    SparseSpec,
    dsa_spec,
    v4_specs,
)
from sglang_wavefill.planner.devices import SM90, Architecture
from sglang_wavefill.planner.plan import DSA_RATIO, MAX_CONTEXT, V4_INDEX_RATIO, heads_per_rank

from .dense import DenseModel

Keys = Annotated[int, Field(ge=1, le=65_536)]
Context = Annotated[int, Field(ge=1, le=MAX_CONTEXT)]
V41Ratios = Annotated[frozenset[Literal[0, 1, 2]], Field(min_length=1)]


class _SparseModel(BaseModel, frozen=True):
    num_attention_heads: PositiveInt
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = KEY_DIM
    index_ratio: ClassVar[int]

    def indexer(self, tokens: int = 1) -> IndexerSpec:
        """Return the indexer's spec, or raise `BadInput`. Every rank holds all of its heads."""
        if self.index_head_dim != KEY_DIM:
            raise BadInput(f"--model: index_head_dim is {self.index_head_dim}, not {KEY_DIM}")
        try:
            return IndexerSpec(self.index_n_heads, tokens, self.index_ratio)
        except ValueError as error:
            raise BadInput(f"--model: {error}") from None

    def _heads(self, tp: int) -> int:
        if (heads := heads_per_rank(self.num_attention_heads, tp)) > MAX_HEADS:
            raise BadInput(f"{heads} heads per rank is past the limit of {MAX_HEADS}")
        return heads


class V4Model(_SparseModel, frozen=True):
    """The fields of a DeepSeek-V4 `config.json` that decide a plan. Defaults are V4-Flash's."""

    model_type: Literal["deepseek_v4"]
    head_dim: Literal[512] = 512
    sliding_window: Keys = 128
    index_topk: Keys = 512
    max_position_embeddings: Context = 1_048_576
    compress_ratios: Annotated[frozenset[Literal[0, 4, 128]], Field(min_length=1)] = frozenset(
        {0, 4, 128}
    )
    # Only `pieces` checks these, so that attention is planned whatever they hold.
    hidden_size: Any = 4_096
    q_lora_rank: Any = 1_024
    o_lora_rank: Any = 1_024
    o_groups: Any = 8
    hc_mult: Any = STREAMS
    index_ratio: ClassVar[int] = V4_INDEX_RATIO

    def specs(self, tp: int = 1, context_limit: int | None = None) -> list[SparseSpec]:
        """Return a spec for each layer kind, as a rank sees it when `tp` ranks share the heads."""
        heads, limit = self._heads(tp), context_limit or self.max_position_embeddings
        return v4_specs(heads, self.compress_ratios, self.index_topk, limit, self.sliding_window)

    def indexer(self, tokens: int = 1) -> IndexerSpec:
        if self.index_ratio not in self.compress_ratios:
            raise BadInput("--model: it has no c4 layers, and so no indexer")
        return super().indexer(tokens)

    def pieces(self, tp: int = 1) -> list[PieceSpec]:
        """Return the fused block's pieces as one of `tp` ranks sees them, or raise `BadInput`."""
        for name in ("hidden_size", "q_lora_rank", "o_lora_rank", "o_groups"):
            if type(size := getattr(self, name)) is not int or size < 1:
                raise BadInput(f"--model: {name} is {size!r}, not a positive whole number")
        if self.hc_mult != STREAMS:
            raise BadInput(f"--model: hc_mult is {self.hc_mult!r}, not {STREAMS}")
        heads = heads_per_rank(self.num_attention_heads, tp)
        if self.o_groups % tp:
            raise BadInput(f"--tp {tp} does not divide {self.o_groups} output groups")
        index_heads = self.indexer().heads if self.index_ratio in self.compress_ratios else 0
        try:
            return v4_pieces(
                hidden=self.hidden_size, heads=heads, groups=self.o_groups // tp,
                q_rank=self.q_lora_rank, o_rank=self.o_lora_rank, index_heads=index_heads,
                ratios=self.compress_ratios,
            )  # fmt: skip
        except ValueError as error:
            raise BadInput(f"--model does not fit the fused block: {error}") from None


class V41Model(V4Model, frozen=True):
    """DeepSeek-V4.1, of which only the attention is ours."""

    model_type: Literal["deepseek_v41", "deepseek_v41_text"]  # type: ignore[assignment]
    compress_ratios: V41Ratios = frozenset({0, 1, 2})  # type: ignore[assignment]

    def indexer(self, tokens: int = 1) -> IndexerSpec:
        raise BadInput("--model: V4.1's indexer has FP4 keys, which we do not score")

    def pieces(self, tp: int = 1) -> list[PieceSpec]:
        raise BadInput("--model: V4.1's layers do not fit the fused block")


class DsaModel(_SparseModel, frozen=True):
    """The fields of a DSA `config.json` that decide a plan. Defaults are DeepSeek-V3.2's.

    DSA is MLA on the keys that an indexer chooses.
    """

    model_type: str
    kv_lora_rank: PositiveInt = LATENT_DIM
    qk_rope_head_dim: int = ROPE_DIM
    index_topk: Keys = 2_048
    max_position_embeddings: Context = 163_840
    index_ratio: ClassVar[int] = DSA_RATIO

    def specs(self, tp: int = 1, fp8: bool = False) -> list[SparseSpec]:
        """Return the one layer kind's spec, as a rank sees it when `tp` ranks share the heads."""
        if (dims := (self.kv_lora_rank, self.qk_rope_head_dim)) != (LATENT_DIM, ROPE_DIM):
            raise BadInput(
                f"--model: its latent and RoPE dimensions are {dims}, not {LATENT_DIM, ROPE_DIM}"
            )
        return [dsa_spec(self._heads(tp), self.index_topk, fp8)]

    def without_indexer(self) -> DenseModel:
        """Return the dense MLA model that is left when every key is attended."""
        kept = {"model_type", "num_attention_heads", "kv_lora_rank", "qk_rope_head_dim"}
        return DenseModel(**self.model_dump(include=kept))


def dsa_is_fp8(kv_cache_dtype: str | None, sm: Architecture) -> bool:
    """Return whether a DSA cache has FP8 rows. SGLang's `auto` is bf16 on sm90, and FP8 later."""
    if kv_cache_dtype == "fp8_e5m2":
        raise BadInput("--kv-cache-dtype fp8_e5m2 is not served for DSA, whose FP8 rows are e4m3")
    return sm != SM90 if kv_cache_dtype in (None, "auto") else kv_cache_dtype in ("fp8", "fp8_e4m3")


SparseModel = V4Model | DsaModel
V4_MODELS = {
    "deepseek-v4-flash": V4Model(model_type="deepseek_v4", num_attention_heads=64),
    "deepseek-v4-pro": V4Model(
        model_type="deepseek_v4", num_attention_heads=128, index_topk=1_024,
        hidden_size=7_168, q_lora_rank=1_536, o_groups=16,
    ),
    "deepseek-v4.1-flash": V41Model(model_type="deepseek_v41", num_attention_heads=64),
}  # fmt: skip
DSA_MODELS = {
    "deepseek-v3.2": DsaModel(model_type="deepseek_v32", num_attention_heads=128),
    "glm-5": DsaModel(
        model_type="glm_moe_dsa", num_attention_heads=64, index_n_heads=32,
        max_position_embeddings=202_752,
    ),
}  # fmt: skip
