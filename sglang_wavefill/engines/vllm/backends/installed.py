"""The record that a backend gives the worker, once it is installed in a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.ops.dense.decoder import DenseDecoder
from sglang_wavefill.ops.sparse.decoder import SparseDecoder


class HookedLayer(Protocol):
    """A layer whose decode we hook. `reached` says whether vLLM has called the hook."""

    reached: bool


class InstalledBackend(NamedTuple):
    """A backend's decoder, its description and the layers that it hooks."""

    decoder: SparseDecoder | DenseDecoder
    backend_info: BackendInfo
    hooked_layers: Sequence[HookedLayer]
    later_bytes: int = 0
    """The bytes that we will allocate once vLLM has sized its KV cache."""
    indexer: HookedLayer | None = None
    """The hook that all of a sparse model's indexers share, if they are ours."""
