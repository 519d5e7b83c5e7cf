"""The only ways in which an engine ends up on stock kernels that it did not plan to use."""

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.settings import Settings

from .status import publisher


def fall_back(reason: str, settings: Settings) -> None:
    """Warn once, or under STRICT raise `Unsupported`."""
    _require_lenience(reason, settings)
    warn_once(f"keeping stock attention: {reason}")
    publisher.set_state("stock", reason)


def fall_back_in_indexer(reason: str, settings: Settings) -> None:
    """The same, but attention is still ours, so the rank stays active."""
    _require_lenience(f"in the indexer, {reason}", settings)
    note_stock_indexer(reason)
    publisher.amend(f"stock indexer ({reason})")


def note_stock_indexer(reason: str) -> None:
    warn_once(f"keeping the stock indexer: {reason}")


def _require_lenience(reason: str, settings: Settings) -> None:
    if settings.strict:
        raise Unsupported(f"wavefill: SGLANG_WAVEFILL_STRICT forbids keeping stock: {reason}")
