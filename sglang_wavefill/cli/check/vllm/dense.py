"""A GQA, MHA or MLA model in vLLM."""

from ....engines.vllm.modes import is_fp8, require_dense_mode, require_room_for_lists
from ....errors import Unsupported
from ....planner.dense.layers import index_list_bytes
from ....planner.dense.models import DenseModel
from ....planner.devices import SM90
from ....serving.engine import installed_release
from ....serving.vllm.ranks import captured_batches, most_requests, speculation
from ..dense import dense_layers, require_plain_layers, route_dense
from ..findings import Findings
from ..prospect import Prospect

# An image's tokens attend to each other, in both directions.
PREFIX_LM_TYPES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2", "umm")


def foresee_dense(model: DenseModel, prospect: Prospect, found: Findings) -> None:
    config, served = prospect.checkpoint.config, prospect.served
    masks = (
        config.is_encoder_decoder, config.canvas_length, config.rswa_window,
        served.attention_config.get("use_non_causal"), _is_prefix_lm(model, prospect),
    )  # fmt: skip
    require_dense_mode(
        speculative=bool(speculation(served)), fast_prefill=served.kv_sharing_fast_prefill,
        special_mask=any(masks),
    )  # fmt: skip
    require_plain_layers(model, prospect)
    if config.uses_alibi:
        raise Unsupported("the model has layers with ALiBi")
    sharers, fp8 = served.tensor_parallel_size, is_fp8(served.kv_cache_dtype)
    layers = dense_layers(model, prospect, found, sharers=sharers, fp8=fp8)
    requests = most_requests(served)
    if context := served.max_model_len or config.max_position_embeddings:
        require_room_for_lists(requests, max(layer.keys_at(context) for layer in layers))

    graphed = max(captured_batches(served), default=0)
    triton = layers[0].mla and prospect.gpu.architecture != SM90
    route_dense(layers, prospect, found, most_requests=requests, stock_is_triton=triton)
    if context:
        found.index_list_bytes = index_list_bytes(layers, graphed, context)


def _is_prefix_lm(model: DenseModel, prospect: Prospect) -> bool:
    config = prospect.checkpoint.config
    if prospect.served.language_model_only and installed_release("vllm") != "0.26.0":
        return False
    if config.is_mm_prefix_lm is not None:
        return bool(config.is_mm_prefix_lm)
    return (config.model_type or model.model_type) in PREFIX_LM_TYPES
