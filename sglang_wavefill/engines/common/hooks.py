"""Helpers for attaching our code to an engine's classes."""

from functools import cache

from sglang_wavefill.log import one_line


def missing_hook(engine: str, error: Exception) -> str:
    """Return the reason for a fallback, when `error` shows that an engine lacks what we hook."""
    return f"this {engine} lacks a hook that wavefill needs ({one_line(error)})"


@cache
def extended(stock_class: type, ours: type) -> type:
    """Return a subclass of `stock_class` in which the methods of `ours` come first."""
    return type(f"Wavefill{stock_class.__name__}", (ours, stock_class), {})
