"""Reports a fallback: stock kernels run where wavefill was asked for and did not route to them."""

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.log import warn_once
from sglang_wavefill.settings import Settings

from .status import publisher


def fall_back(reason: str, settings: Settings) -> None:
    """Warn once and mark this rank as stock, or under STRICT raise `Unsupported`."""
    _raise_if_strict(reason, settings)
    warn_once(f"keeping stock attention: {reason}")
    publisher.set_state("stock", reason)


def note_stock_layers(count: int, reason: str) -> None:
    """Warn once that some attention layers are stock, and add them to the status.

    The others are ours, so the rank stays active, even under STRICT.
    """
    warn_once(f"{count} attention layer(s) stay stock: {reason}")
    publisher.set_stock_layers(count, reason)


def fall_back_in_indexer(reason: str, settings: Settings) -> None:
    """Warn once that the indexer is stock, or under STRICT raise `Unsupported`.

    Attention is still ours, so the rank stays active.
    """
    _raise_if_strict(f"in the indexer, {reason}", settings)
    note_stock_indexer(reason)
    publisher.amend(f"stock indexer ({reason})")


def note_stock_indexer(reason: str) -> None:
    """Warn once that the indexer is stock, even under STRICT."""
    warn_once(f"keeping the stock indexer: {reason}")


def _raise_if_strict(reason: str, settings: Settings) -> None:
    if settings.strict:
        raise Unsupported(f"wavefill: SGLANG_WAVEFILL_STRICT forbids keeping stock: {reason}")
