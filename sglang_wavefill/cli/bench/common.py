"""What `wavefill bench` does alike for every kernel family."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING

from sglang_wavefill import __version__
from sglang_wavefill.bench.results import OURS, READ_FLOOR, Part, Provenance, Timed, summarise
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.ops.sparse.spec import Contexts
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
    for context in args.context or [min(TYPICAL_CONTEXT, limit)]:
        longest = args.longest or context
        if not context <= longest <= limit:
            raise BadInput(
                f"expected --context {context} <= --longest {longest} <= the limit, {limit}"
            )
        yield Contexts(context, longest)


def contexts(args: argparse.Namespace, limit: int) -> Contexts:
    if len(args.context or ()) > 1:
        raise BadInput("--context takes a list only with --layer indexer")
    return next(each_contexts(args, limit))


def baselines(args: argparse.Namespace, offered: Sequence[str], of: str) -> Sequence[str]:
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


@contextmanager
def memory_for(size: str) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise Unsupported(f"the GPU has too little free memory for {size}") from None


def measure_all(
    kind: type[Part], cases: Sequence[tuple[str, Callable[[], Timed]]], args: argparse.Namespace,
    bench: "BenchmarkRunner", packages: Sequence[str] = PACKAGES,
) -> Iterator[Part]:  # fmt: skip
    """The results so far, after each case. A case is a name for its size, and what measures it."""
    installed = {name: d.version for name in packages for d in metadata.distributions(name=name)}
    rows: list[Timed] = []
    for size, measure in cases:
        if sys.stderr.isatty():
            print(f"measuring {len(rows) + 1} of {len(cases)}", end="\r", file=sys.stderr)
        with memory_for(size):
            rows.append(measure())
        yield kind(
            command=shlex.join(["wavefill", *args.words]), gpu=str(bench.gpu),
            versions={OURS: __version__} | installed, skipped=bench.skipped, rows=rows,
        )  # fmt: skip


def framed(results: Provenance, body: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    heading = [f"{results.gpu}; {versions}", f"Microseconds per layer, from: {results.command}"]
    return "\n".join([*heading, *body, *(f"Skipped {n}: {w}" for n, w in results.skipped.items())])


def time_cells(row: Timed) -> dict[str, object]:
    cells: dict[str, object] = {
        name.replace(READ_FLOOR, "read floor"): f"{us:.1f}" for name, us in row.us.items()
    }
    return cells | ({"speed-up": f"{row.speed_up:.2f}x"} if row.speed_up else {})


def over_stock(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    if ratios := [row.speed_up for row in rows if row.speed_up]:
        yield f"{label}, speed-up over the fastest stock: {summarise(ratios)}"
    for name in dict.fromkeys(name for row in rows for name in row.us):
        if lacking := sum(name not in row.us for row in rows):
            yield f"{label}: {lacking} of those rows lack {name}, which may have been the fastest"


def over_each_stock(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    for name in dict.fromkeys(name for row in rows for name in row.stock_us):
        gains = (row.us[name] / row.us[OURS] for row in rows if name in row.us)
        yield f"{label}, speed-up over {name}: {summarise(gains)}"


def over_fixed_targets(label: str, rows: Sequence[Timed]) -> Iterator[str]:
    for target in dict.fromkeys(target for row in rows for target in row.fixed_target_us):
        timed = [row for row in rows if target in row.fixed_target_us]
        gains = (row.fixed_target_us[target] / row.us[OURS] for row in timed)
        yield f"{label}, speed-up over TARGET_CTAS={target}: {summarise(gains)}"
