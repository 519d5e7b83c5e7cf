"""Takes our name off SGLang's arguments as they are resolved, and leaves a mark in its place."""

from dataclasses import is_dataclass
from typing import Any

from .modes import NAME, flag_obstacle, flagged_fields

MARK = "_wavefill"
# Up to 0.5.19 resolution writes to the fields, so a copy such as `Engine(**asdict(args))` would
# have neither our name nor the mark. Those releases never read this field, so it keeps the name.
SPARE_FIELD = "file_storage_path"


def is_marked(args: Any) -> bool:
    return getattr(args, MARK, False)


def is_flagged(args: Any) -> bool:
    return bool(flagged_fields(args)) or getattr(args, SPARE_FIELD, None) == NAME


def take_flag(args: Any, obstacle: str | None) -> None:
    """From 0.5.20, `args` is a view that records our writes and leaves the fields as given."""
    from ...settings import load_settings
    from ..fallback import fall_back

    settings = load_settings()  # A bad one stops start-up here, before any weights load.
    for field in flagged_fields(args):
        setattr(args, field, None)
    if obstacle := flag_obstacle(args) or obstacle:
        fall_back(obstacle, settings)
    elif is_dataclass(args):
        setattr(args, MARK, True)
        setattr(args, SPARE_FIELD, NAME)


def mark_if_flagged(args: Any) -> None:
    """For resolved arguments whose fields still have our name."""
    if flagged_fields(args) and not flag_obstacle(args):
        setattr(args, MARK, True)
