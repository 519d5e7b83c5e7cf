"""Tuned tables for dense layers, with whichever routes a test wants."""

from sglang_wavefill.tables.entries.dense import DenseEntry
from sglang_wavefill.tables.format import empty_table, write_table
from sglang_wavefill.tables.lookup import installed_triton


def dense_entries(spec, routes, stock, parts=2):
    """`routes` gives "ours" or "stock" for each batch size."""
    shared = {"layer": spec, "stock": stock, "parts": parts, "us": {}, "stock_us": {}}
    return [DenseEntry(batch=n, use_stock=name == "stock", **shared) for n, name in routes.items()]


def tune(patch, folder, gpu, entries, triton=None):
    """Make these the operator's tuned entries."""
    (folder := folder / "tuned").mkdir(exist_ok=True)
    table = empty_table(gpu, triton or installed_triton()).with_entries(entries)
    write_table(table, folder / "dense.json")
    patch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(folder))
