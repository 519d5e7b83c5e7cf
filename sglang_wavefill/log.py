"""The package's log. Its lines go to whatever handlers the engine has set up."""

import logging
from functools import cache

logger = logging.getLogger("sglang_wavefill")
# `sglang.Engine` logs only errors by default, and must still say whether wavefill is on.
logger.setLevel(logging.INFO)


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged the same one."""
    logger.warning("wavefill: %s", message)


def one_line(error: BaseException) -> str:
    """Return an error's type and last line. Triton's compile errors give their cause last."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()}" if lines else type(error).__name__
