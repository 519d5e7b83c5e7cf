"""Puts our methods in front of a class that the engine chose, which passes its tests as before."""

from functools import cache


@cache
def extended(stock_class: type, ours: type) -> type:
    return type(f"Wavefill{stock_class.__name__}", (ours, stock_class), {})
