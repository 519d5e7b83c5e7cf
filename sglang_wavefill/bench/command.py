"""Turns the options of `wavefill bench` into timed cases, in ways that all operations share.

Each operation's own `command.py` has `STOCK_KERNELS`, the names that `--stock` takes;
`is_chosen(args, model)`; `measure(args, model)`, which yields the results so far after each case;
and `load(*paths)`. None imports torch until it measures, so the command starts quickly.
"""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING

from sglang_wavefill import __version__
from sglang_wavefill.bench.results import OURS, Results, Timed
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.ops.sparse.spec import Contexts
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.planner.plan import TYPICAL_CONTEXT
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables, load_tables

if TYPE_CHECKING:
    from sglang_wavefill.bench.runner import BenchmarkRunner

BATCHES = (1, 2, 4, *range(8, 97, 8), 112, 128, 136, 144, 160, 192, 224, 256)
PACKAGES = (
    "torch",
    "triton",
    "sglang",
    "sglang-kernel",
    "sgl-flash-mla",
    "flashinfer-python",
    "vllm",
)


def each_contexts(args: argparse.Namespace, limit: int) -> Iterator[Contexts]:
    """Yield the context lengths for each value of `--context`, within `limit` tokens."""
    for context in args.context or [min(TYPICAL_CONTEXT, limit)]:
        longest = args.longest or context
        if not context <= longest <= limit:
            raise BadInput(
                f"expected --context {context} <= --longest {longest} <= the limit, {limit}"
            )
        yield Contexts(context, longest)


def contexts(args: argparse.Namespace, limit: int) -> Contexts:
    """Return the context lengths, for an operation that takes only one `--context`."""
    if len(args.context or ()) > 1:
        raise BadInput("--context takes a list only with --layer indexer")
    return next(each_contexts(args, limit))


def baselines(args: argparse.Namespace, offered: Sequence[str], of: str) -> Sequence[str]:
    """Return the stock kernels that `--stock` names, or else all that are `offered`."""
    if others := [name for name in args.stock or () if name not in offered]:
        raise BadInput(f"--stock {','.join(others)} has no kernel for {of}")
    return args.stock or offered


def tables_for(bench: "BenchmarkRunner", settings: Settings) -> TunedTables:
    import triton

    return load_tables(bench.gpu, triton.__version__, settings.tuned_dir, strict=True)


def require_gpu() -> None:
    import torch

    from sglang_wavefill.ops.common.triton_utils import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        raise Unsupported("timing needs a GPU and no TRITON_INTERPRET; try `wavefill demo`")


def current_gpu(settings: Settings) -> Gpu:
    """Describe the GPU that would be timed, or raise `Unsupported` if there is none."""
    require_gpu()
    from sglang_wavefill.ops.common.device import describe_gpu

    from .timing import current_device

    return describe_gpu(current_device(), settings.sm_count)


@contextmanager
def memory_for(size: str) -> Iterator[None]:
    """Turn running out of GPU memory into `Unsupported`, with a message that names `size`."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise Unsupported(f"the GPU has too little free memory for {size}") from None


def measure_all(
    results_type: type[Results], cases: Sequence[tuple[str, Callable[[], Timed]]],
    args: argparse.Namespace, bench: "BenchmarkRunner", packages: Sequence[str] = PACKAGES,
) -> Iterator[Results]:  # fmt: skip
    """Measure each case, and yield all the results so far.

    A case is a name for its size, and the function that measures it.
    """
    installed = {name: d.version for name in packages for d in metadata.distributions(name=name)}
    rows: list[Timed] = []
    for size, measure in cases:
        if sys.stderr.isatty():
            print(f"measuring {len(rows) + 1} of {len(cases)}", end="\r", file=sys.stderr)
        with memory_for(size):
            rows.append(measure())
        yield results_type(
            command=shlex.join(["wavefill", *args.words]), gpu=str(bench.gpu),
            versions={OURS: __version__} | installed, skipped=bench.skipped, rows=rows,
        )  # fmt: skip
