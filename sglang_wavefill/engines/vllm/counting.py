"""Tells the step counter of each step of vLLM's model runner, and of its full CUDA graphs.

Piecewise graphs need nothing, because attention runs between them.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from operator import countOf
from typing import Any

from vllm.config import CUDAGraphMode

from sglang_wavefill.engines.common.counter import Routes, step_counter
from sglang_wavefill.log import one_line, warn_once
from sglang_wavefill.status import Reason

CAPTURED = "_wavefill_routes"


class RunnerCounter:
    """Hooks a model runner, which must not have captured its graphs yet.

    The worker's own `execute_model` would not do: Ray's executor calls the runner directly.
    """

    def __init__(self, runner: Any, config: Any) -> None:
        self._verified_tokens, self._counts = 1 + config.num_speculative_tokens, True
        try:
            if hasattr(runner, "_determine_batch_execution_and_padding"):
                _watch_dispatch(runner)
            else:
                _watch_graph_managers()
            self._execute_stock, runner.execute_model = runner.execute_model, self._execute
        except (ImportError, AttributeError) as error:
            warn_once(f"steps are not counted: {one_line(error)}")
        else:
            step_counter.publish()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Count nothing meanwhile. Some of vLLM's warm-ups look like real steps."""
        self._counts = False
        try:
            yield
        finally:
            self._counts = True

    def _execute(self, scheduler_output: Any, *args: Any, **options: Any) -> Any:
        step_counter.routes = {}
        output = self._execute_stock(scheduler_output, *args, **options)
        if self._counts and not options.get("dummy_run"):  # An idle data-parallel rank runs those.
            try:
                step_counter.end_step(*self._decoded(scheduler_output))
            except (AttributeError, KeyError) as error:
                warn_once(f"steps are not counted: {one_line(error)}")
        return output

    def _decoded(self, step: Any) -> tuple[int, Reason]:
        """Return the arguments of `end_step`. A request decodes if it has drafts, or one token."""
        scheduled, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        total = tokens = step.total_num_scheduled_tokens
        if len(scheduled) not in (total, len(drafts)):  # Usual steps skip this walk.
            tokens = countOf(scheduled.values(), 1) + sum(map(scheduled.__getitem__, drafts))
        if tokens < total:
            return tokens, "mixed"
        return tokens, "no_drafts" if total < len(scheduled) * self._verified_tokens else "other"


def _watch_dispatch(runner: Any) -> None:
    """Hook the older of 0.26's two runners, which dispatches a capture as it does a step."""
    dispatch_stock = runner._determine_batch_execution_and_padding
    captured: dict[Hashable, Routes] = defaultdict(dict)

    def dispatch(*args: Any, **options: Any) -> Any:
        mode, descriptor, *_ = result = dispatch_stock(*args, **options)
        step_counter.routes = captured[descriptor] if mode is CUDAGraphMode.FULL else {}
        return result

    runner._determine_batch_execution_and_padding = dispatch


@cache
def _watch_graph_managers() -> None:
    """Make each manager keep its graphs' routes. A draft model's has none to keep."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager

    capture_stock, replay_stock = CudaGraphManager.capture, ModelCudaGraphManager.run_fullgraph

    @wraps(capture_stock)
    def capture(
        manager: Any, create_forward_fn: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        captured: dict[Hashable, Routes] = vars(manager).setdefault(CAPTURED, {})

        def create(descriptor: Hashable, *args: Any, **options: Any) -> Any:
            # The last call for a descriptor is for its capture, and any earlier one for a warm-up.
            step_counter.routes = captured[descriptor] = {}
            return create_forward_fn(descriptor, *args, **options)

        result = capture_stock(manager, create, *args, **options)
        step_counter.routes = {}
        return result

    @wraps(replay_stock)
    def run_fullgraph(manager: Any, desc: Hashable, *args: Any, **options: Any) -> Any:
        step_counter.routes = getattr(manager, CAPTURED, {}).get(desc, {})
        return replay_stock(manager, desc, *args, **options)

    CudaGraphManager.capture, ModelCudaGraphManager.run_fullgraph = capture, run_fullgraph
