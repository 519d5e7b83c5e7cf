"""A GQA, MHA or MLA model in SGLang."""

from ....engines.sglang.modes import (
    DENSE_NAMES,
    NAME,
    dense_drafts,
    require_dense_mode,
    require_plain_architecture,
)
from ....errors import Unsupported
from ....planner.dense.layers import index_list_bytes
from ....planner.dense.models import DenseModel
from ....planner.devices import SM90
from ....serving.sglang.ranks import captured_batches, head_sharers, with_draft_defaults
from ..dense import dense_layers, require_plain_layers, route_dense
from ..findings import Findings, adaptive_warning
from ..prospect import Prospect, shapes_may_be_unserved

FP8_CACHES, WIDE_CACHES = ("fp8_e4m3", "fp8_e5m2"), ("auto", "bf16", "bfloat16")


def foresee_dense(model: DenseModel, prospect: Prospect, found: Findings) -> None:
    config, served, gpu = prospect.checkpoint.config, prospect.served, prospect.gpu
    require_dense_mode(
        context_parallel=served.dcp_size > 1 or served.enable_prefill_cp,
        two_batch_overlap=served.enable_two_batch_overlap, diffusion=bool(served.dllm_algorithm),
        encoder_decoder=config.is_encoder_decoder, unified_memory=served.enable_unified_memory,
        megakernel=served.enable_nvidia_megakernel,
    )  # fmt: skip
    preset = "LlamaForCausalLM" if model.model_type == "llama" else ""
    require_plain_architecture(architecture := (config.architectures or [preset])[0])
    require_plain_layers(model, prospect)
    if served.kv_cache_dtype not in (*FP8_CACHES, *WIDE_CACHES):
        raise Unsupported(f"a KV cache in {served.kv_cache_dtype} is not served")
    if (named := served.attention_backend) not in (None, NAME, *DENSE_NAMES):
        raise Unsupported(f"we do not extend the {named} backend")
    default = (
        "fa3" if gpu.architecture == SM90 else "triton" if model.kv_lora_rank else "flashinfer"
    )
    stock = default if named in (None, NAME) else named
    speculation = with_draft_defaults(served, architecture)
    drafts = dense_drafts(speculation, served.prefill_attention_backend or stock, stock)
    if drafts and served.speculative_adaptive:
        found.warnings.append(adaptive_warning(drafts))
    with shapes_may_be_unserved():
        sharers, fp8 = head_sharers(served), served.kv_cache_dtype in FP8_CACHES
    layers = dense_layers(model, prospect, found, sharers=sharers, fp8=fp8, tokens=drafts or 1)
    if layers[0].mla and layers[0].fp8 and prospect.checkpoint.fp8_cache:
        found.warnings.append("an FP8 MLA cache stays on stock, unless its stored scales are all 1")

    most = captured_batches(served, is_v4=False)[-1]
    route_dense(layers, prospect, found, most_requests=most, stock_is_triton=stock == "triton")
    if context := served.context_length or config.max_position_embeddings:
        found.index_list_bytes = index_list_bytes(layers, most, context)
