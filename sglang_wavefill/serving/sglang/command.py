"""An SGLang serve command."""

from collections.abc import Sequence

from ...engines.sglang.modes import NAME
from ..command import Served, Switched
from .arguments import (
    DECODE_FLAG,
    DEFAULT_PORT,
    parse_serve_arguments,
    wavefill_flags,
    without_wavefill,
)


class SglangServed(Served):
    default_port = DEFAULT_PORT
    parse = staticmethod(parse_serve_arguments)

    @property
    def api_key(self) -> str | None:
        return self.args.api_key or None

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> Switched:
        # Whatever backend a unit names then keeps the prefill, so that only decode differs.
        added = wavefill_flags(self.parse([*self.words, *flags])) if typed else [DECODE_FLAG, NAME]
        return Switched(without_wavefill(typed), [*flags, *added * ours])
