"""What an adapter gives the worker, once it has taken over a model's decode."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ...decode.dense.decoder import DenseDecoder
from ...decode.sparse.decoder import SparseDecoder
from ..report import Served


class Seam(Protocol):
    """Where one layer's decode comes to us."""

    reached: bool


class Takeover(NamedTuple):
    decoder: SparseDecoder | DenseDecoder
    served: Served
    seams: Sequence[Seam]
    later_bytes: int = 0
    """What we will allocate once vLLM has sized its KV cache."""
