"""Decides, once per backend instance, between our backend and the stock one."""

import time
from typing import Any

import sglang
import torch

from ...decode.decoder import SparseDecoder
from ...decode.device import describe_gpu
from ...errors import Unsupported
from ...log import logger, warn_once
from ...planner.layers import LAYER_KINDS, MAX_HEADS, Layer, v4_layers
from ...planner.routing import choose_route
from ...settings import Settings, load_settings
from ..fallback import fall_back
from ..report import report_start
from . import missing_hook


def choose_backend(name: str, stock: Any, runner: Any, started: float) -> Any:
    """`stock` is what SGLang's factory `name` has built for this runner, just before `started`."""
    if runner.is_draft_worker:
        return stock  # The target's own line says why a speculative server is stock.
    if runner.server_args.disaggregation_mode == "prefill":
        logger.info("wavefill idle: a prefill server does not decode")
        return stock
    settings = load_settings()
    try:
        _require_supported_server(name, runner)
        return _build_v4(stock, runner, settings, started)
    except Unsupported as error:
        fall_back(str(error), settings)
    except (ImportError, AttributeError) as error:
        fall_back(missing_hook(error), settings)
    return stock


def _require_supported_server(name: str, runner: Any) -> None:
    args = runner.server_args
    if name != "dsv4":
        model = runner.model_config.hf_config.architectures[0]
        raise Unsupported(f"{model} is not DeepSeek-V4, the one model family that is served")
    if not runner.spec_algorithm.is_none():
        raise Unsupported("speculative decoding verifies in place of decoding, which is not served")
    if args.enable_deterministic_inference or args.rl_on_policy_target:
        raise Unsupported("deterministic inference needs bits that do not depend on the batch")
    if runner.dtype != torch.bfloat16:
        raise Unsupported(f"the model runs in {runner.dtype}, not bfloat16")


def _build_v4(stock: Any, runner: Any, settings: Settings, started: float) -> Any:
    from . import releases
    from .backend import WavefillV4Backend

    if type(stock) is not WavefillV4Backend.__base__:
        raise Unsupported(f"SGLang chose {type(stock).__name__}, which we do not extend")
    releases.require_hooks(stock)
    pool = stock.token_to_kv_pool
    ratios = releases.layer_ratios(pool)
    if others := set(ratios.values()) - set(LAYER_KINDS):
        raise Unsupported(f"layers with compress ratio {sorted(others)} are not served")
    if others_named := releases.cache_layouts(pool) - {"v4"}:
        raise Unsupported(f"the KV cache layout is {', '.join(sorted(others_named))}, not v4")

    device = torch.device(runner.device, runner.gpu_id)
    gpu = describe_gpu(device, settings.sm_count)
    layers = _layers(runner, set(ratios.values()))
    routes = [choose_route(gpu, layer, 1, settings.pins.force_ours) for layer in layers]
    if not any(route.ours for route in routes):
        raise Unsupported(
            f"every layer is routed to stock on {gpu}: {routes[0].reason}. "
            "If `wavefill bench` shows a win, set SGLANG_WAVEFILL_ROUTE=ours"
        )

    extra_pages = {pool.get_extra_key_page_size(i) for i, ratio in ratios.items() if ratio}
    page_sizes = (releases.window_page_size(pool), *sorted(extra_pages))
    decoder = SparseDecoder(gpu, device, layers[0].heads, page_sizes, settings.pins)
    backend = WavefillV4Backend(runner, decoder, settings)
    if sglang.__version__ not in releases.TESTED_RELEASES:
        warn_once(f"SGLang {sglang.__version__} is untested, but has the hooks that we need")
    seconds = time.monotonic() - started
    report_start(f"SGLang {sglang.__version__}", decoder, layers, settings, seconds)
    return backend


def _layers(runner: Any, ratios: set[int]) -> list[Layer]:
    """As the config describes them. Each launch is planned from its own tensors' shapes."""
    from sglang.srt.runtime_context import get_parallel

    config = runner.model_config
    heads = config.num_attention_heads // get_parallel().attn_tp_size
    if heads > MAX_HEADS:
        raise Unsupported(f"{heads} heads per rank is past the limit of {MAX_HEADS}")
    return v4_layers(heads, ratios, config.hf_text_config.index_topk, config.context_len)
