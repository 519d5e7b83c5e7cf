"""The SGLang plugin. `plugin.register` is its entry point."""

from ...log import one_line


def missing_hook(error: Exception) -> str:
    return f"this SGLang lacks a hook that wavefill needs ({one_line(error)})"
