"""The stock sequences that the fused block replaces, by name."""

from sglang_wavefill.ops.block.params import Weights
from sglang_wavefill.ops.block.spec import PieceSpec
from sglang_wavefill.race.block import FUSED_MHC, VLLM

from .baselines_sglang import load_in_sglang
from .baselines_vllm import load_in_vllm
from .sequence import Loaded, Piece


def load_piece(name: str, spec: PieceSpec, weights: Weights) -> Loaded:
    """Hand a piece's weights to an engine. SGLang's two names differ in the hyper-connection."""
    if name == VLLM:
        return load_in_vllm(spec, weights)
    return Loaded(weights, load_in_sglang(spec, weights, fused_mhc=name == FUSED_MHC))


def stock_piece(name: str, spec: PieceSpec, weights: Weights) -> Piece:
    return load_piece(name, spec, weights).stock
