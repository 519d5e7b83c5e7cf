"""Thin adapters from serving engines to `decode`."""

from ..log import one_line


def missing_hook(engine: str, error: Exception) -> str:
    return f"this {engine} lacks a hook that wavefill needs ({one_line(error)})"
