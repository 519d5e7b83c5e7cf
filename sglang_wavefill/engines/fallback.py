"""The one way in which an engine ends up on stock kernels that it did not plan to use."""

from ..errors import Unsupported
from ..log import warn_once
from ..settings import Settings
from .board import board


def fall_back(reason: str, settings: Settings) -> None:
    """Warn once, or under STRICT raise `Unsupported`."""
    if settings.strict:
        raise Unsupported(f"wavefill: SGLANG_WAVEFILL_STRICT forbids keeping stock: {reason}")
    warn_once(f"keeping stock attention: {reason}")
    board.post_state("stock", reason)
