"""The layers of a model that a command's options choose."""

import argparse
from collections.abc import Sequence
from typing import TypeVar

from ..errors import BadInput
from ..planner.dense.layers import DenseLayer
from ..planner.dense.models import DenseModel
from ..planner.devices import Architecture
from ..planner.indexer import Indexer
from ..planner.layers import LAYER_KINDS, Layer
from ..planner.models import DsaModel, SparseModel, dsa_is_fp8
from .options import refuse, wants_fp8

INDEXER = Indexer.kind
SPARSE_KINDS = (*LAYER_KINDS.values(), "dsa", INDEXER)
KINDS = (*SPARSE_KINDS, "full", "window")
AnyLayer = TypeVar("AnyLayer", Layer, DenseLayer)


def dense_layers(args: argparse.Namespace, model: DenseModel, tp: int) -> list[DenseLayer]:
    return _chosen(args, args.layer, model.layers(tp, wants_fp8(args), args.draft_tokens))


def sparse_layers(
    args: argparse.Namespace, model: SparseModel, tp: int, sm: Architecture
) -> list[Layer]:
    """Those of attention, so none for `--layer indexer` alone."""
    if isinstance(model, DsaModel):
        layers = model.layers(tp, dsa_is_fp8(args.kv_cache_dtype, sm))
    else:
        refuse(args, "is for dense models and DSA", "--kv-cache-dtype")
        layers = model.layers(tp, args.context_limit)
    if args.layer == [INDEXER]:
        return []
    return _chosen(args, [kind for kind in args.layer or () if kind != INDEXER], layers)


def chosen_indexers(args: argparse.Namespace, model: SparseModel) -> list[Indexer]:
    """It must be asked for, since programs that read our output expect attention alone."""
    return [model.indexer(args.draft_tokens)] if INDEXER in (args.layer or ()) else []


def context_limit(args: argparse.Namespace, model: SparseModel) -> int:
    return args.context_limit or model.max_position_embeddings


def _chosen(
    args: argparse.Namespace, kinds: Sequence[str] | None, layers: Sequence[AnyLayer]
) -> list[AnyLayer]:
    if kept := [layer for layer in layers if not kinds or layer.kind in kinds]:
        return kept
    raise BadInput(f"--layer: {args.model} has no {' or '.join(kinds or ())} layers")
