"""What `wavefill check` must know of each engine."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Protocol

from ...planner.dense.models import DenseModel
from ...planner.models import SparseModel
from .findings import Findings
from .prospect import Prospect


class Foresight(Protocol):
    """Its methods raise `Unsupported` where the whole server would keep stock attention."""

    @property
    def tested_releases(self) -> Sequence[str]: ...

    @property
    def switches(self) -> Sequence[str]:
        """Options that take no value."""

    @property
    def unread_options(self) -> Sequence[str]: ...

    plugin_group: str
    plugins_variable: str
    model_option: str

    def loads_plugin(self, listed: str) -> bool:
        """Given the value of `plugins_variable`."""

    def is_flagged(self, served: argparse.Namespace) -> bool: ...

    def add_flag(self, served: argparse.Namespace) -> None: ...

    def why_idle(self, served: argparse.Namespace) -> str | None: ...

    def require_flag_to_arrive(self, served: argparse.Namespace) -> None: ...

    def require_mode(self, served: argparse.Namespace, environment: Mapping[str, str]) -> None: ...

    def dense(self, model: DenseModel, prospect: Prospect, found: Findings) -> None: ...

    def sparse(self, model: SparseModel, prospect: Prospect, found: Findings) -> None: ...
