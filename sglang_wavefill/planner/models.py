"""A model's attention shapes, from a preset or a model folder."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ..errors import BadInput
from ..json_files import read_record
from .dense.models import DENSE_MODELS, DenseModel
from .layers import MAX_CONTEXT, MAX_HEADS, Layer, heads_per_rank, v4_layers

Keys = Annotated[int, Field(ge=1, le=65_536)]


class Model(BaseModel, frozen=True):
    """The fields of a DeepSeek-V4 `config.json` that decide a plan. Defaults are V4-Flash's."""

    model_type: Literal["deepseek_v4"]
    num_attention_heads: Annotated[int, Field(ge=1)]
    head_dim: Literal[512] = 512
    sliding_window: Keys = 128
    index_topk: Keys = 512
    max_position_embeddings: Annotated[int, Field(ge=1, le=MAX_CONTEXT)] = 1_048_576
    compress_ratios: Annotated[frozenset[Literal[0, 4, 128]], Field(min_length=1)] = frozenset(
        {0, 4, 128}
    )

    def layers(self, tp: int = 1, context_limit: int | None = None) -> list[Layer]:
        """One of each kind, as a rank sees it when `tp` ranks share the heads."""
        heads = heads_per_rank(self.num_attention_heads, tp)
        if heads > MAX_HEADS:
            raise BadInput(f"{heads} heads per rank is past the limit of {MAX_HEADS}")
        limit = context_limit or self.max_position_embeddings
        return v4_layers(heads, self.compress_ratios, self.index_topk, limit, self.sliding_window)


MODELS = {
    "deepseek-v4-flash": Model(model_type="deepseek_v4", num_attention_heads=64),
    "deepseek-v4-pro": Model(model_type="deepseek_v4", num_attention_heads=128, index_topk=1024),
}


PRESETS: dict[str, Model | DenseModel] = {**MODELS, **DENSE_MODELS}


class _Family(BaseModel):
    model_type: str


def load_model(name: str) -> Model | DenseModel:
    """A folder with a `config.json`, that file itself, or a preset in any letter case."""
    path = Path(os.path.expanduser(name))
    config = path / "config.json" if path.is_dir() else path
    if not config.is_file():
        if preset := PRESETS.get(name.strip().lower().removeprefix("deepseek-ai/")):
            return preset
        raise BadInput(
            f"--model {name} is neither a folder with a config.json nor one of {', '.join(PRESETS)}"
        )
    if read_record(config, _Family, "a model's config").model_type == "deepseek_v4":
        return read_record(config, Model, "a DeepSeek-V4 config")
    return read_record(config, DenseModel, "a dense model's config")
