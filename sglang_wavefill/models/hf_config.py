"""Flattens a Hugging Face config into the fields of its decoder, with its class's defaults."""

import json
from copy import deepcopy
from typing import Any

from sglang_wavefill.errors import CannotTell

Fields = dict[str, Any]
DECODER_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
MAX_LAYERS = 4_096  # A config class makes lists with an entry for each layer.


def text_config(config: Fields) -> Fields:
    """Return the language model's config, which a multimodal model nests.

    >>> text_config({"model_type": "a", "thinker_config": {"text_config": {"head_dim": 64}}})
    {'model_type': 'a', 'head_dim': 64}
    """
    for key in DECODER_KEYS:
        if isinstance(nested := config.get(key), dict):
            return text_config({"model_type": config.get("model_type")} | nested)
    return config


def fields_of(config: Any) -> Fields:
    """Return a config object's fields, also under the usual names that its class maps to them."""
    fields: Fields = json.loads(json.dumps(config.to_dict(), default=str))
    return fields | {
        usual: fields[own] for usual, own in config.attribute_map.items() if own in fields
    }


def class_fields(decoder: Fields) -> Fields | None:
    """Return the fields that transformers' own class makes of a decoder's, if it has a class.

    This runs no code of the model's. It raises `CannotTell` if the class refuses the config.
    """
    try:
        from transformers import CONFIG_MAPPING
    except ImportError:
        return None
    if (model_type := decoder["model_type"]) not in CONFIG_MAPPING:
        return None
    if isinstance(layers := decoder.get("num_hidden_layers"), int) and layers > MAX_LAYERS:
        raise CannotTell(f"its config has more than {MAX_LAYERS} layers")
    try:
        return text_config(fields_of(CONFIG_MAPPING[model_type].from_dict(deepcopy(decoder))))
    except Exception as error:
        raise CannotTell(
            f"transformers refuses its config: {' '.join(str(error).split())}"
        ) from None
