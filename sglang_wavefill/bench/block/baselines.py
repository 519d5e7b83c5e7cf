"""The stock sequences that the fused block replaces, by name."""

from contextlib import suppress
from importlib import import_module

from sglang_wavefill.ops.block.params import Weights
from sglang_wavefill.ops.block.spec import PieceSpec
from sglang_wavefill.race.base import EngineName
from sglang_wavefill.race.block import FUSED_MHC, VLLM

from . import baselines_sglang, baselines_vllm
from .sequence import Loaded, Piece


def import_stock(engine: EngineName) -> None:
    """Import the slowest of the engine's modules ahead of their use."""
    for module in (baselines_vllm if engine == "vllm" else baselines_sglang).SLOW_IMPORTS:
        with suppress(Exception):  # Only the pieces that need it should fail, and they say why.
            import_module(module)


def load_piece(name: str, spec: PieceSpec, weights: Weights) -> Loaded:
    """Hand a piece's weights to an engine. SGLang's two names differ in the hyper-connection."""
    if name == VLLM:
        return baselines_vllm.load_in_vllm(spec, weights)
    return Loaded(weights, baselines_sglang.load_in_sglang(spec, weights, name == FUSED_MHC))


def stock_piece(name: str, spec: PieceSpec, weights: Weights) -> Piece:
    return load_piece(name, spec, weights).stock
