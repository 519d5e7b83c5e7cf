"""Finds a model's `config.json`, and reads its attention shapes and its quantisation."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from sglang_wavefill.errors import BadInput
from sglang_wavefill.json_files import read_record

from .dense import DENSE_MODELS, DenseModel
from .sparse import DSA_MODELS, V4_MODELS, DsaModel, SparseModel, V4Model, V41Model

PRESETS: dict[str, SparseModel | DenseModel] = {**V4_MODELS, **DSA_MODELS, **DENSE_MODELS}


class _Family(BaseModel):
    model_type: str


def load_model(name: str) -> SparseModel | DenseModel:
    """Return a model's attention shapes, from a folder, a `config.json` or a preset's name.

    A preset may be in any letter case.
    """
    path = Path(os.path.expanduser(name))
    config = path / "config.json" if path.is_dir() else path
    if not config.is_file():
        preset = name.strip().lower().removeprefix("deepseek-ai/").removeprefix("zai-org/")
        if preset in PRESETS:
            return PRESETS[preset]
        raise BadInput(
            f"--model {name} is neither a folder with a config.json nor one of {', '.join(PRESETS)}"
        )
    family = read_record(config, _Family, "a model's config").model_type
    if family == "deepseek_v4":
        return read_record(config, V4Model, "a DeepSeek-V4 config")
    if family.removesuffix("_text") == "deepseek_v41":
        return read_record(config, V41Model, "a DeepSeek-V4.1 config")
    dense = read_record(config, DenseModel, "a dense model's config")
    is_dsa = dense.index_topk and dense.kv_lora_rank
    return read_record(config, DsaModel, "a DSA model's config") if is_dsa else dense


class _Quantisation(BaseModel):
    """The quantisation fields of DeepSeek's, ModelOpt's and compressed-tensors' configs."""

    quant_method: str | None = None
    quant_algo: str | None = None
    moe_quant_algo: str | None = None
    format: str | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None
    quantization: "_Quantisation | None" = None

    @property
    def fp8_cache(self) -> bool:
        scheme = self.kv_cache_scheme
        if isinstance(scheme, dict):
            return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return (scheme or self.kv_cache_quant_algo or "").upper() == "FP8"

    def __str__(self) -> str:
        name = self.quant_algo or self.format or self.quant_method or "quantised"
        experts = f", with {self.moe_quant_algo.upper()} experts" if self.moe_quant_algo else ""
        return name.upper() + experts


class _Config(BaseModel):
    """The fields of a `config.json` that decide whether an engine's attention can be ours."""

    architectures: list[str] | None = None
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    max_position_embeddings: int | None = None
    is_encoder_decoder: bool = False
    index_kpool: int = 1
    learnable_sink: bool = False
    quantization_config: _Quantisation | None = None
    text_config: "_Config | None" = None
    # Models differ in these fields' types, and only their truth matters here.
    model_type: Any = None
    alibi: Any = None
    position_encoding_type: Any = None
    attn_config: Any = None
    canvas_length: Any = None
    rswa_window: Any = None
    is_mm_prefix_lm: Any = None

    @property
    def uses_alibi(self) -> bool:
        nested = isinstance(self.attn_config, dict) and self.attn_config.get("alibi")
        named = self.position_encoding_type == "alibi" or self.model_type == "bloom"
        return bool(self.alibi or nested or named)


@dataclass(frozen=True)
class Checkpoint:
    """Everything that `wavefill check` reads of a model, without its weights."""

    name: str
    model: SparseModel | DenseModel
    config: _Config
    """The config's other fields. A preset has only the defaults."""
    quantisation: _Quantisation | None

    @property
    def fp8_cache(self) -> bool:
        return bool(self.quantisation and self.quantisation.fp8_cache)


def read_checkpoint(name: str, environment: Mapping[str, str]) -> Checkpoint:
    """Read a model from a folder, a preset, or a Hugging Face name in this machine's cache."""
    path = Path(os.path.expanduser(name))
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file() and not (path := _in_hub_cache(name, environment)).is_file():
        try:
            return Checkpoint(f"{name} (a preset)", load_model(name), _Config(), None)
        except BadInput as error:
            raise BadInput(f"{error}, nor in the cache at {_hub_cache(environment)}") from None
    config = read_record(path, _Config, "a model's config")
    if config.text_config:  # A multimodal model.
        config = config.model_copy(
            update=config.text_config.model_dump(
                exclude_unset=True, exclude={"quantization_config", "model_type"}
            )
        )
    quantisation = config.quantization_config
    if not quantisation and (beside := path.with_name("hf_quant_config.json")).is_file():
        quantisation = read_record(beside, _Quantisation, "a quantisation config")
    quantisation = quantisation and (quantisation.quantization or quantisation)
    return Checkpoint(name, load_model(str(path)), config, quantisation)


def _hub_cache(environment: Mapping[str, str]) -> Path:
    home = environment.get("HF_HOME", f"{environment.get('HOME', '~')}/.cache/huggingface")
    return Path(os.path.expanduser(environment.get("HF_HUB_CACHE", f"{home}/hub")))


def _in_hub_cache(name: str, environment: Mapping[str, str]) -> Path:
    repository = _hub_cache(environment) / f"models--{name.replace('/', '--')}"
    main = repository / "refs/main"
    return (
        repository
        / "snapshots"
        / (main.read_text().strip() if main.is_file() else "")
        / "config.json"
    )
