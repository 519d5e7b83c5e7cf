"""The vLLM plugin. `plugin.register` is its entry point."""

from ...log import logger, one_line


def missing_hook(error: Exception) -> str:
    return f"this vLLM lacks a hook that wavefill needs ({one_line(error)})"


def log_as_vllm_does() -> None:
    """vLLM gives handlers only to its own logger."""
    logger.parent = logger.manager.getLogger("vllm")
