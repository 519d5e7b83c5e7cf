"""Takes `wavefill` off SGLang's arguments, and leaves a mark in its place.

SGLang replaces a backend name that it does not know on V4, and skips its per-model defaults on
other models. So the name is taken off before those steps. The mark travels with the arguments to
the scheduler processes, where the backend factories read it.
"""

from typing import Any

from sglang_wavefill.engines.common.args import NAME

from .compat import SPARE_FIELD, resolves_in_place
from .support import flag_obstacle, flagged_fields

MARK = "_wavefill"


def is_marked(args: Any) -> bool:
    return getattr(args, MARK, False)


def is_flagged(args: Any) -> bool:
    """Return whether the arguments ask for wavefill, or are a copy of ones that did."""
    return bool(flagged_fields(args)) or getattr(args, SPARE_FIELD, None) == NAME


def take_flag(args: Any, obstacle: str | None) -> None:
    """Clear the fields that name wavefill, and fall back to stock if there is an `obstacle`.

    Arguments that are resolved in place are marked now. Others keep our name in their fields, for
    `mark_if_flagged`.
    """
    from sglang_wavefill.engines.common.fallback import fall_back
    from sglang_wavefill.settings import load_settings

    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    for field in flagged_fields(args):
        setattr(args, field, None)
    if obstacle := flag_obstacle(args) or obstacle:
        fall_back(obstacle, settings)
    elif resolves_in_place(args):
        setattr(args, MARK, True)
        setattr(args, SPARE_FIELD, NAME)


def mark_if_flagged(args: Any) -> None:
    """Mark resolved arguments whose fields still have our name."""
    if flagged_fields(args) and not flag_obstacle(args):
        setattr(args, MARK, True)
