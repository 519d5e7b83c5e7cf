"""Race our launches and the stock kernel on this GPU, and save the winners for the server."""

import argparse
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BadInput
from ..planner.devices import SM90
from ..planner.grid import MOST_BALANCED_BATCH
from ..planner.layers import TYPICAL, Layer
from ..planner.models import Model, load_model
from ..planner.tables.entries import Entry
from ..planner.tables.table import add_entry, empty_table, file_name, read_table
from ..serving.ranks import GRAPH_BATCHES
from ..settings import load_settings
from .bench.common import chosen, memory_for, require_gpu
from .bench.sparse import KINDS, STOCK_KERNELS
from .options import add_model_arguments, count, list_of, one_of, refuse
from .table import say

if TYPE_CHECKING:
    from ..bench.sparse import SparseBench

FOLDER = Path("wavefill-tuned")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tp", type=list_of(count()), default=[4], help="ranks that share the heads (default: 4)")
    add("--batch", type=list_of(count(MOST_BALANCED_BATCH)), help="default: SGLang's, 1 to 512")
    add("--layer", type=list_of(one_of(KINDS)), help=f"{', '.join(KINDS)} (default: all)")
    add_model_arguments(parser)
    add("--stock", type=one_of(STOCK_KERNELS), help="default: SGLang's for this GPU")
    add("--out", type=Path, metavar="DIR", help=f"default: SGLANG_WAVEFILL_TUNED_DIR, or {FOLDER}")
    add("--again", action="store_true", help="also race what the table already holds")


def run(args: argparse.Namespace) -> None:
    settings, model = load_settings(), load_model(args.model)
    if not isinstance(model, Model):
        raise BadInput(f"--model {args.model} is dense, and only DeepSeek-V4 has tuned tables")
    refuse(args, "is for dense models", "--kv-cache-dtype")
    ranks = [chosen(args, model.layers(tp, args.context_limit)) for tp in args.tp]
    folder = (args.out or settings.tuned_dir or FOLDER).expanduser().absolute()
    require_gpu()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise BadInput(f"{folder} cannot be written to")

    from ..bench.sparse import SparseBench

    # A table records the free choice, whatever is pinned.
    unpinned = settings.model_copy(update={"nsplit": None, "target_ctas": None, "block_h": None})
    bench = SparseBench(unpinned, ())
    args.stock = args.stock or ("flashmla" if bench.gpu.architecture == SM90 else "flashinfer")
    summaries = [_tune_rank(bench, layers, folder, args) for layers in ranks]
    if why := bench.skipped.get(args.stock):
        say(f"{args.stock} could not be raced, so earlier routing stands: {why}")
    if args.json:
        print(json.dumps(summaries, indent=2))
        return
    for summary in summaries:
        print("{file}: {entries} launches, {raced} raced now, {stock} to stock".format(**summary))
    if not (settings.tuned_dir and settings.tuned_dir.samefile(folder)):
        print(f"To use them, set SGLANG_WAVEFILL_TUNED_DIR to {folder}")


def _tune_rank(
    bench: "SparseBench", layers: Sequence[Layer], folder: Path, args: argparse.Namespace
) -> dict[str, object]:
    """The file is rewritten after each race, so an interrupted run keeps what it finished."""
    import triton

    path = folder / file_name(bench.gpu, triton.__version__, layers[0].heads)
    held = _entries_in(path, bench, triton.__version__)
    done = {(e.layer, e.batch) for e in held if e.stock == args.stock and not args.again}
    cases = [(layer, batch) for batch in args.batch or GRAPH_BATCHES for layer in layers]
    cases = [case for case in cases if case not in done]
    say(f"{layers[0].heads} heads on {bench.gpu}: {len(cases)} races, into {path}")
    for entry in _race_all(bench, cases, args.stock):
        add_entry(entry, path, empty_table(bench.gpu, triton.__version__))
    entries = read_table(path).entries
    stock = sum(entry.use_stock for entry in entries)
    return {"file": str(path), "entries": len(entries), "raced": len(cases), "stock": stock}


def _entries_in(path: Path, bench: "SparseBench", triton: str) -> list[Entry]:
    if not path.exists():
        return []
    try:
        table = read_table(path)
    except BadInput as damage:
        raise BadInput(f"{damage}. Delete it to tune afresh") from None
    if not table.is_for(bench.gpu, triton):
        raise BadInput(f"{path} was tuned for another GPU or Triton than its name says")
    return table.entries


def _race_all(
    bench: "SparseBench", cases: Sequence[tuple[Layer, int]], stock: str
) -> Iterator[Entry]:
    from ..bench.tuner import tune

    started = time.monotonic()
    for number, (layer, batch) in enumerate(cases, 1):
        with memory_for(f"batch {batch}"):
            entry = tune(bench, layer, batch, stock)
        yield entry
        ours, theirs = (us.get(TYPICAL.name) for us in (entry.us, entry.stock_us))
        say(
            f"[{number}/{len(cases)}, {time.monotonic() - started:.0f} s] "
            f"{layer.kind} batch {batch}: {entry.variant} {entry.cut.brief} {ours} us"
            + (f", {stock} {theirs} us" if theirs else f", no {stock} ({bench.skipped[stock]})")
            + (", stock wins" if entry.use_stock else "")
        )
