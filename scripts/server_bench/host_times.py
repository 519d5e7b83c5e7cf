"""Prints how long the host spends in an attention backend's calls, stock's or ours."""

import gc
import statistics
import time
from functools import wraps
from typing import Any

CALLS_FOR_EACH_LINE = 500


def stop_full_collections() -> None:
    """Turn off Python's full garbage collections.

    One stalls SGLang's HTTP process for hundreds of steps. vLLM freezes its own heap.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)


def time_sglang(_: None, runner: Any, *__: Any, **___: Any) -> None:
    """Time the SGLang backend's calls for metadata and for decode.

    The first two come once a step, under graphs and without. The last comes once a layer.
    """
    if not runner.is_draft_worker:
        for name in ("init_forward_metadata_out_graph", "init_forward_metadata", "forward_decode"):
            _time(runner.attn_backend, name)


def time_vllm() -> None:
    from vllm.v1.worker.utils import AttentionGroup

    create = AttentionGroup.create_metadata_builders

    def create_timed(group: Any, *arguments: Any, **options: Any) -> None:
        create(group, *arguments, **options)
        for builder in group.metadata_builders:
            _time(builder, "build")

    AttentionGroup.create_metadata_builders = create_timed


def _time(owner: Any, name: str) -> None:
    method, spans = getattr(owner, name), []

    @wraps(method)
    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments, **options)
        spans.append(time.perf_counter() - started)
        if len(spans) == CALLS_FOR_EACH_LINE:
            print(f"host: {name} {statistics.median(spans) * 1e6:.0f} us", flush=True)
            spans.clear()
        return result

    setattr(owner, name, timed)
