"""The server that `wavefill check` foresees."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ...errors import BadInput, Unsupported
from ...planner.devices import Gpu
from ...serving.checkpoint import Checkpoint
from ...settings import Settings


@dataclass(frozen=True)
class Prospect:
    checkpoint: Checkpoint
    served: argparse.Namespace
    """The engine's arguments."""
    environment: Mapping[str, str]
    gpu: Gpu
    settings: Settings


@contextmanager
def shapes_may_be_unserved() -> Iterator[None]:
    """What is a mistake to `wavefill plan` is, to a server, a reason to keep stock."""
    try:
        yield
    except BadInput as error:
        raise Unsupported(str(error).removeprefix("--model: ")) from None
