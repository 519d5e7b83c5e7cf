"""What an adapter gives the worker, once it has taken over a model's decode."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.sparse.decoder import SparseDecoder


class HookedLayer(Protocol):
    """Where one layer's decode comes to us."""

    reached: bool


class InstalledBackend(NamedTuple):
    decoder: SparseDecoder | DenseDecoder
    backend_info: BackendInfo
    hooked_layers: Sequence[HookedLayer]
    later_bytes: int = 0
    """What we will allocate once vLLM has sized its KV cache."""
