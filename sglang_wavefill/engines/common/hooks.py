"""Attaches our code to an engine's classes, and words the failure to do so."""

from functools import cache

from sglang_wavefill.log import one_line


def missing_hook(engine: str, error: Exception) -> str:
    return f"this {engine} lacks a hook that wavefill needs ({one_line(error)})"


@cache
def extended(stock_class: type, ours: type) -> type:
    return type(f"Wavefill{stock_class.__name__}", (ours, stock_class), {})
