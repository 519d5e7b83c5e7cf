"""Tells the step counter of each step of SGLang's target model, and of its decode graphs."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from sglang_wavefill.engines.common.counter import Routes, step_counter
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.status import COUNTS_REPORT_S, Reason

from .hooks import CAPTURE, FORWARD, hook_once

WATCHED = "_wavefill_watched"


def count_steps() -> None:
    """Start counting. Call it before the graphs are captured."""
    hook_once(CAPTURE, _capture, "AROUND")
    hook_once(FORWARD, _forward, "AROUND")
    threading.Thread(target=_keep_publishing, name="wavefill counts", daemon=True).start()


def _keep_publishing() -> None:
    """Publish by the clock, so that the last steps before a server goes idle are seen too."""
    while True:
        time.sleep(COUNTS_REPORT_S)
        step_counter.publish()


def _forward(
    forward: Callable[..., Any], runner: Any, forward_batch: Any, *args: Any, **options: Any
) -> Any:
    """Count a call of `ModelRunner.forward`, which warm-ups and captures do not make."""
    if runner.is_draft_worker:
        return forward(runner, forward_batch, *args, **options)
    try:
        tokens, if_unrouted = _begin_step(runner, forward_batch)
    except AttributeError as error:
        warn_once(f"steps are not counted: {one_line(error)}")
        tokens, if_unrouted = 0, "other"
    output = forward(runner, forward_batch, *args, **options)
    step_counter.end_step(tokens, if_unrouted)
    return output


def _begin_step(runner: Any, batch: Any) -> tuple[int, Reason]:
    """Return the arguments of `end_step`, before SGLang pads the batch or changes its mode."""
    mode = batch.forward_mode
    if mode.is_target_verify():  # Its metadata may be built already, and its routes noted.
        return batch.input_ids.shape[0], "other"
    step_counter.routes = {}
    if mode.is_decode():
        if not runner.spec_algorithm.is_none():
            return batch.batch_size, "no_drafts"
        return batch.batch_size, "mixed" if batch.is_extend_in_batch else "other"
    ones = (batch.extend_seq_lens_cpu or []).count(1)
    # While a data-parallel peer prefills, the scheduler may present a decode as an extend.
    presented = batch.global_num_tokens_cpu is not None and ones == batch.batch_size
    return ones if mode.is_mixed() or presented else 0, "mixed"


def _capture(capture: Callable[..., Any], graph_runner: Any, *args: Any, **options: Any) -> Any:
    """Give one graph's capture routes of its own, from the building of its metadata on."""
    try:
        if not graph_runner.model_runner.is_draft_worker:
            _watch_graphs(graph_runner.backend)
    except AttributeError as error:
        warn_once(f"replayed steps are counted as stock: {one_line(error)}")
    step_counter.routes = {}
    result = capture(graph_runner, *args, **options)
    step_counter.routes = {}
    return result


def _watch_graphs(backend: Any) -> None:
    """Make the holder of a runner's graphs keep each one's routes, under SGLang's own key."""
    if hasattr(backend, WATCHED):
        return
    capture_stock, replay_stock = backend.capture_one, backend.replay
    captured: dict[Hashable, Routes] = {}

    def capture_one(shape_key: Hashable, *args: Any, **options: Any) -> Any:
        captured[shape_key] = step_counter.routes
        return capture_stock(shape_key, *args, **options)

    def replay(shape_key: Hashable, *args: Any, **options: Any) -> Any:
        step_counter.routes = captured.get(shape_key, {})
        return replay_stock(shape_key, *args, **options)

    backend.capture_one, backend.replay = capture_one, replay
    setattr(backend, WATCHED, True)
