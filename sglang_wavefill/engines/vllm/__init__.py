"""The vLLM plugin. `plugin.register` is its entry point."""

from ...log import logger


def log_as_vllm_does() -> None:
    """vLLM gives handlers only to its own logger."""
    logger.parent = logger.manager.getLogger("vllm")
