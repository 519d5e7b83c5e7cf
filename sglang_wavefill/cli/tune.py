"""Race our launches and the stock kernel on this GPU, and save the winners for the server."""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang_wavefill.bench.command import memory_for, require_gpu
from sglang_wavefill.bench.indexer import command as indexer
from sglang_wavefill.bench.sparse import command as sparse
from sglang_wavefill.engines.sglang.defaults import GRAPH_BATCHES, SPECULATIVE_BATCHES
from sglang_wavefill.errors import BadInput
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.selection import (
    SPARSE_KINDS,
    chosen_indexers,
    context_limit,
    sparse_specs,
)
from sglang_wavefill.models.sparse import SparseModel, V4Model
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.config import MAX_BALANCED_BATCH
from sglang_wavefill.ops.sparse.spec import TYPICAL, SparseSpec
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.printing import say
from sglang_wavefill.settings import Settings, load_settings
from sglang_wavefill.tables.entries.indexer import IndexerEntry
from sglang_wavefill.tables.entries.sparse import SparseEntry
from sglang_wavefill.tables.format import add_entry, empty_table, file_name, read_table

from .options import add_model_arguments, count, list_of, one_of

if TYPE_CHECKING:
    from sglang_wavefill.bench.runner import BenchmarkRunner

FOLDER = Path("wavefill-tuned")
OVERRIDES = ("nsplit", "target_ctas", "block_h", "indexer_block", "indexer_warps")
# A verify with more tokens than this takes long to tune, and much memory.
MAX_DEFAULT_TOKENS = 1_024


class TuningJobs(NamedTuple):
    """The specs and batch sizes to tune for one table, and the function that tunes each."""

    bench: "BenchmarkRunner"
    of: str
    """The layout or operation in the table's name, as `file_name` takes it."""
    cases: Sequence[tuple[SparseSpec | IndexerSpec, int]]
    stock: str
    run: Callable[[Any, int, str], SparseEntry | IndexerEntry]
    context_limit: int | None = None
    """The indexer's context limit in tokens. An attention layer's is in its spec."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, kinds = parser.add_argument, ", ".join(SPARSE_KINDS)
    stock_names = list_of(one_of([*sparse.STOCK_KERNELS, *indexer.STOCK_KERNELS]))
    add("--tp", type=list_of(count()), default=[4], help="ranks that share the heads (default: 4)")
    add("--batch", type=list_of(count(MAX_BALANCED_BATCH)), help="default: SGLang's, 1 to 512")
    add("--layer", type=list_of(one_of(SPARSE_KINDS)), help=f"{kinds} (default: attention)")
    add_model_arguments(parser)
    add("--stock", type=stock_names, help="attention's, the indexer's or both (default: SGLang's)")
    add("--out", type=Path, metavar="DIR", help=f"default: SGLANG_WAVEFILL_TUNED_DIR, or {FOLDER}")
    add("--again", action="store_true", help="also race what the table already holds")


def run(args: argparse.Namespace) -> None:
    settings, model = load_settings(), load_model(args.model)
    if isinstance(model, DenseModel):
        raise BadInput(f"--model {args.model} is dense, and only sparse models have tuned tables")
    _require_sound_options(args, model)
    folder = (args.out or settings.tuned_dir or FOLDER).expanduser().absolute()
    require_gpu()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BadInput(f"{folder} cannot be written to")

    # A table records the free choice, whatever is overridden.
    free = settings.model_copy(update=dict.fromkeys(OVERRIDES))
    tables = [*_attention_jobs(args, model, free), *_indexer_jobs(args, model, free)]
    summaries = [_fill_table(jobs, folder, args.again) for jobs in tables]
    stock_names = {jobs.stock for jobs in tables}
    for name, why in {n: why for jobs in tables for n, why in jobs.bench.skipped.items()}.items():
        then = ", so earlier routing stands" * (name in stock_names)
        say(f"{name} could not be raced{then}: {why}")
    if args.json:
        print(json.dumps(summaries, indent=2))
        return
    for summary in summaries:
        print("{file}: {entries} launches, {raced} raced now, {stock} to stock".format(**summary))
    if not args.layer:
        print("To race the indexer too, run this with --layer indexer")
    if not (settings.tuned_dir and settings.tuned_dir.samefile(folder)):
        print(f"To use them, set SGLANG_WAVEFILL_TUNED_DIR to {folder}")


def _require_sound_options(args: argparse.Namespace, model: SparseModel) -> None:
    """Raise `BadInput` for options that conflict, before the GPU is asked for anything."""
    specs = [spec for tp in args.tp for spec in sparse_specs(args, model, tp, SM90)]
    offers = [sparse.stock_kernels(model)] if specs else []
    offers += [list(indexer.STOCK_KERNELS) for _ in chosen_indexers(args, model)]
    named = set(args.stock or ())
    if sum(bool(named.intersection(offer)) for offer in offers) < len(named):
        choices = " and ".join(f"one of {', '.join(offer)}" for offer in offers)
        raise BadInput(f"--stock takes {choices} for these layers")
    if max(_batches(args)) * args.draft_tokens > MAX_BALANCED_BATCH:
        raise BadInput(f"--batch times --draft-tokens is past {MAX_BALANCED_BATCH}")


def _batches(args: argparse.Namespace) -> Sequence[int]:
    verified = [n for n in SPECULATIVE_BATCHES if n * args.draft_tokens <= MAX_DEFAULT_TOKENS]
    return args.batch or (verified if args.draft_tokens > 1 else GRAPH_BATCHES)


def _stock(args: argparse.Namespace, offered: Sequence[str], default: str) -> str:
    return next((name for name in args.stock or () if name in offered), default)


def _attention_jobs(
    args: argparse.Namespace, model: SparseModel, settings: Settings
) -> Iterator[TuningJobs]:
    """Yield a table's jobs for each `--tp`.

    A verified token is planned as a request, so a verify's entries are decode's.
    """
    from sglang_wavefill.bench.sparse.measure import SparseBench, tune_sparse

    bench = SparseBench(settings, ())
    sm = bench.gpu.architecture
    for specs in filter(None, (sparse_specs(args, model, tp, sm) for tp in args.tp)):
        layout = specs[0].layout
        default = sparse.STOCK_BY_LAYOUT[layout][0] if sm == SM90 else "flashinfer"
        cases = [(spec, n * args.draft_tokens) for n in _batches(args) for spec in specs]
        stock = _stock(args, sparse.stock_kernels(model), default)
        yield TuningJobs(
            bench, layout * (layout != "v4"), cases, stock, partial(tune_sparse, bench)
        )


def _indexer_jobs(
    args: argparse.Namespace, model: SparseModel, settings: Settings
) -> Iterator[TuningJobs]:
    from sglang_wavefill.bench.indexer.measure import IndexerBench, tune_indexer

    for each in chosen_indexers(args, model):
        bench = IndexerBench(settings, ())
        on_tilelang = isinstance(model, V4Model) and bench.gpu.architecture != SM90
        stock = _stock(args, indexer.STOCK_KERNELS, "tilelang" if on_tilelang else "deepgemm")
        limit, cases = context_limit(args, model), [(each, batch) for batch in _batches(args)]
        tune = partial(tune_indexer, bench, context_limit=limit)
        yield TuningJobs(bench, each.kind, cases, stock, tune, limit)


def _fill_table(jobs: TuningJobs, folder: Path, again: bool) -> dict[str, object]:
    """Tune what a table lacks, and return its summary.

    The file is rewritten after each entry, so an interrupted run keeps what it finished.
    """
    import triton

    gpu, heads = jobs.bench.gpu, jobs.cases[0][0].heads
    path = folder / file_name(gpu, triton.__version__, heads, jobs.of)
    held = _entries_in(path, jobs.bench, triton.__version__)
    comparable = (e for e in held if getattr(e, "context_limit", None) == jobs.context_limit)
    done = {(e.spec, e.batch) for e in comparable if e.stock == jobs.stock and not again}
    cases = [case for case in jobs.cases if case not in done]
    say(f"{heads} heads on {gpu}: {len(cases)} races, into {path}")
    for entry in _tune_all(jobs._replace(cases=cases)):
        add_entry(entry, path, empty_table(gpu, triton.__version__))
    entries = read_table(path).all_entries
    stock = sum(entry.use_stock for entry in entries)
    return {"file": str(path), "entries": len(entries), "raced": len(cases), "stock": stock}


def _entries_in(path: Path, bench: "BenchmarkRunner", triton: str) -> list[Any]:
    if not path.exists():
        return []
    try:
        table = read_table(path)
    except BadInput as damage:
        raise BadInput(f"{damage}. Delete it to tune afresh") from None
    if not table.is_for(bench.gpu, triton):
        raise BadInput(f"{path} was tuned for another GPU or Triton than its name says")
    return table.all_entries


def _tune_all(jobs: TuningJobs) -> Iterator[SparseEntry | IndexerEntry]:
    started, stock, skipped = time.monotonic(), jobs.stock, jobs.bench.skipped
    for number, (spec, batch) in enumerate(jobs.cases, 1):
        with memory_for(f"batch {batch}"):
            entry = jobs.run(spec, batch, stock)
        yield entry
        ours, theirs = (us.get(TYPICAL.name) for us in (entry.us, entry.stock_us))
        say(
            f"[{number}/{len(jobs.cases)}, {time.monotonic() - started:.0f} s] "
            f"{spec.kind} batch {batch}: {entry.launch} {ours} us"
            + (f", {stock} {theirs} us" if theirs else f", no {stock} ({skipped[stock]})")
            + (", stock wins" if entry.use_stock else "")
        )
