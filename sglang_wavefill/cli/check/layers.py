"""Foresees what each layer kind will run on, by the planner calls that the server makes."""

import argparse
from collections.abc import Mapping

from ...planner.dense.models import DenseModel
from ...planner.devices import Gpu
from ...serving.checkpoint import Checkpoint
from ...settings import Settings
from .dense import foresee_dense
from .findings import Findings
from .sparse import foresee_sparse


def foresee_layers(
    checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu, settings: Settings,
    environment: Mapping[str, str], found: Findings,
) -> None:  # fmt: skip
    """Raises `Unsupported` where the whole server would keep stock attention."""
    weights = f"; weights in {checkpoint.quantisation}" if checkpoint.quantisation else ""
    found.facts["model"] = checkpoint.name + weights
    if isinstance(checkpoint.model, DenseModel):
        foresee_dense(checkpoint.model, checkpoint, served, gpu, settings, found)
    else:
        foresee_sparse(checkpoint.model, checkpoint, served, gpu, settings, environment, found)
