"""Finds a model's `config.json`, and reads its attention shapes and its quantisation."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from sglang_wavefill.errors import BadInput, CannotTell
from sglang_wavefill.json_files import read_record

from .dense import DENSE_MODELS, DenseModel
from .families import require_known
from .hf_config import Fields, class_fields, text_config
from .sparse import DSA_MODELS, V4_MODELS, DsaModel, SparseModel, V4Model, V41Model

PRESETS: dict[str, SparseModel | DenseModel] = {**V4_MODELS, **DSA_MODELS, **DENSE_MODELS}
# These belong to the whole model, even where its decoder's config has them too.
WHOLE_MODEL_FIELDS = ("architectures", "model_type", "quantization_config")
Record = TypeVar("Record", bound=BaseModel)


class _File(BaseModel, extra="allow"):
    model_type: str


class EngineConfig(BaseModel):
    """A model's config as an engine's own classes read it, with the command's overrides."""

    path: Path
    whole: Fields
    decoder: Fields
    """The language model's fields, and those that the engine derives."""
    generates: bool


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
    # Models differ in these fields' types, and only their truth matters here.
    model_type: Any = None
    alibi: Any = None
    position_encoding_type: Any = None
    attn_config: Any = None
    is_diffusion: Any = Field(
        default=None, validation_alias=AliasChoices("is_diffusion", "canvas_length")
    )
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
    doubt: str | None = None
    """Why the server may read the config otherwise than we have."""
    is_preset: bool = False

    @property
    def fp8_cache(self) -> bool:
        return bool(self.quantisation and self.quantisation.fp8_cache)

    @property
    def architecture(self) -> str:
        """The name by which an engine finds the model's code. A preset has only its type."""
        names = self.config.architectures or [self.config.model_type or self.model.model_type]
        return str(names[0])

    def require_known(self) -> None:
        """Raise `CannotTell` unless the config shows all that the model's attention does."""
        require_known(self.architecture, self.model.model_type)
        if self.doubt:
            raise CannotTell(f"{self.name}: {self.doubt}")


def load_model(name: str) -> SparseModel | DenseModel:
    """Return a model's attention shapes, from anything that `read_checkpoint` takes."""
    return read_checkpoint(name, os.environ).model


def find_config(
    name: str, environment: Mapping[str, str], revision: str | None = None
) -> Path | None:
    """Return the config of a folder, of its own path, or of a Hugging Face name in the cache."""
    path, revision = Path(os.path.expanduser(name)), revision or "main"
    repository = hub_cache(environment) / f"models--{name.replace('/', '--')}"
    if os.path.isfile(reference := repository / "refs" / revision):
        revision = reference.read_text().strip()
    places = path / "config.json", path, repository / "snapshots" / revision / "config.json"
    return next(filter(os.path.isfile, places), None)


def read_checkpoint(
    name: str, environment: Mapping[str, str], by_engine: EngineConfig | None = None,
    revision: str | None = None,
) -> Checkpoint:  # fmt: skip
    """Read a model from a folder, a Hugging Face name in this machine's cache, or a preset.

    Unless the engine has read it, transformers' classes fill in a dense model's defaults.
    """
    if not (path := by_engine.path if by_engine else find_config(name, environment, revision)):
        return _preset(name, environment)
    whole = read_record(path, _File, "a model's config").model_dump()
    decoder, doubt = text_config(whole), None
    record, description = _record_of(decoder)
    if by_engine:
        # An engine may read a sparse model with another model's class, and give it that type.
        own_type = {} if record is DenseModel else {"model_type": decoder["model_type"]}
        whole, decoder = whole | by_engine.whole, decoder | by_engine.decoder | own_type
        record, description = _record_of(decoder)
        doubt = None if by_engine.generates else "the engine would not generate text with it"
    elif record is DenseModel:
        decoder, doubt = _with_defaults(decoder)
        doubt = doubt and f"{doubt}. Run the check beside the engine"
    model = _validated(record, decoder, f"{path} is not {description}")

    stated = {key: value for key, value in (whole | decoder).items() if value is not None}
    stated |= {key: whole[key] for key in WHOLE_MODEL_FIELDS if whole.get(key)}
    config = _validated(_Config, stated, f"{path} is not a model's config")
    quantisation = config.quantization_config
    if not quantisation and (beside := path.with_name("hf_quant_config.json")).is_file():
        quantisation = read_record(beside, _Quantisation, "a quantisation config")
    quantisation = quantisation and (quantisation.quantization or quantisation)
    return Checkpoint(name, model, config, quantisation, doubt)


def _preset(name: str, environment: Mapping[str, str]) -> Checkpoint:
    preset = name.strip().lower().removeprefix("deepseek-ai/").removeprefix("zai-org/")
    if preset not in PRESETS:
        raise BadInput(
            f"--model {name} is neither a folder with a config.json nor one of "
            f"{', '.join(PRESETS)}, nor in the cache at {hub_cache(environment)}"
        )
    return Checkpoint(f"{name} (a preset)", PRESETS[preset], _Config(), None, is_preset=True)


def _record_of(decoder: Fields) -> tuple[type[SparseModel | DenseModel], str]:
    """Return the class that holds this decoder's shapes, and what a message calls its config."""
    model_type = str(decoder["model_type"]).removesuffix("_text")
    if model_type == "deepseek_v4":
        return V4Model, "a DeepSeek-V4 config"
    if model_type == "deepseek_v41":
        return V41Model, "a DeepSeek-V4.1 config"
    if decoder.get("index_topk") and decoder.get("kv_lora_rank"):
        return DsaModel, "a DSA model's config"
    return DenseModel, "a dense model's config"


def _with_defaults(decoder: Fields) -> tuple[Fields, str | None]:
    """Return a dense decoder's fields with its class's defaults, and any doubt that is left."""
    try:
        if fields := class_fields(decoder):
            return decoder | fields, None
    except CannotTell as error:
        return decoder, str(error)
    has_window = decoder.get("sliding_window") and decoder.get("use_sliding_window", True)
    if has_window and not (decoder.get("layer_types") or decoder.get("swa_num_key_value_heads")):
        return decoder, "only its config class says which layers have the sliding window"
    return decoder, None


def _validated(record: type[Record], fields: Fields, complaint: str) -> Record:
    try:
        return record.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{complaint}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def hub_cache(environment: Mapping[str, str]) -> Path:
    """Return the folder in which Hugging Face keeps the models that it has downloaded.

    >>> str(hub_cache({"HOME": "/home/me", "XDG_CACHE_HOME": "/data"}))
    '/data/huggingface/hub'
    """
    caches = environment.get("XDG_CACHE_HOME", f"{environment.get('HOME', '~')}/.cache")
    home = environment.get("HF_HOME", f"{caches}/huggingface")
    return Path(os.path.expanduser(environment.get("HF_HUB_CACHE", f"{home}/hub")))
