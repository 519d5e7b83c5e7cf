"""Turns a command's options into the specs of the model's layers that they choose."""

import argparse
from collections.abc import Sequence
from typing import TypeVar

from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.block.spec import PieceSpec
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.spec import LAYER_KINDS, LOW_RATIO_KINDS, SparseSpec
from sglang_wavefill.planner.devices import Architecture

from .dense import DenseModel
from .sparse import DsaModel, SparseModel, V4Model, dsa_is_fp8

INDEXER, BLOCK = IndexerSpec.kind, "block"
SPARSE_KINDS = (*LAYER_KINDS.values(), *LOW_RATIO_KINDS.values(), "dsa", INDEXER)
KINDS = (*SPARSE_KINDS, BLOCK, "full", "window")
AnySpec = TypeVar("AnySpec", SparseSpec, DenseSpec)


def refuse(args: argparse.Namespace, why: str, *options: str) -> None:
    """Raise `BadInput` if any of the options was given. Each must have `None` as its default."""
    for option in options:
        if getattr(args, option.removeprefix("--").replace("-", "_")) not in (None, "auto"):
            raise BadInput(f"{option} {why}")


def wants_fp8(args: argparse.Namespace) -> bool:
    return (args.kv_cache_dtype or "").startswith("fp8")


def dense_specs(args: argparse.Namespace, model: DenseModel, tp: int) -> list[DenseSpec]:
    """Return the specs of the dense layers that `--layer` chooses."""
    return _chosen(args, args.layer, model.specs(tp, wants_fp8(args), args.draft_tokens))


def sparse_specs(
    args: argparse.Namespace, model: SparseModel, tp: int, sm: Architecture
) -> list[SparseSpec]:
    """Return the specs to time for the attention that `--layer` chooses."""
    return [*dict.fromkeys(spec.as_measured for spec in sparse_layers(args, model, tp, sm))]


def sparse_layers(
    args: argparse.Namespace, model: SparseModel, tp: int, sm: Architecture
) -> list[SparseSpec]:
    """Return the attention specs that `--layer` chooses, so none if it names no attention."""
    if isinstance(model, DsaModel):
        specs = model.specs(tp, dsa_is_fp8(args.kv_cache_dtype, sm))
    else:
        refuse(args, "is for dense models and DSA", "--kv-cache-dtype")
        specs = model.specs(tp, args.context_limit)
    kinds = [kind for kind in args.layer or () if kind not in (INDEXER, BLOCK)]
    return [] if args.layer and not kinds else _chosen(args, kinds, specs)


def chosen_indexers(args: argparse.Namespace, model: SparseModel) -> list[IndexerSpec]:
    """Return the indexer's spec if `--layer` names it, or else nothing.

    It must be asked for, since programs that read our output expect attention alone.
    """
    return [model.indexer(args.draft_tokens)] if INDEXER in (args.layer or ()) else []


def asks_for_block(args: argparse.Namespace) -> bool:
    """Return whether `--layer` names the fused block. Like the indexer, it must be asked for."""
    return BLOCK in (args.layer or ())


def block_pieces(
    args: argparse.Namespace, model: SparseModel | DenseModel, tp: int
) -> list[PieceSpec]:
    """Return a rank's pieces of the fused block, or raise `BadInput` if the model has none."""
    if not isinstance(model, V4Model):
        raise BadInput(f"--layer {BLOCK} is for DeepSeek-V4, which {args.model} is not")
    return model.pieces(tp)


def context_limit(args: argparse.Namespace, model: SparseModel) -> int:
    return args.context_limit or model.max_position_embeddings


def _chosen(
    args: argparse.Namespace, kinds: Sequence[str] | None, specs: Sequence[AnySpec]
) -> list[AnySpec]:
    if kept := [spec for spec in specs if not kinds or spec.kind in kinds]:
        return kept
    raise BadInput(f"--layer: {args.model} has no {' or '.join(kinds or ())} layers")
