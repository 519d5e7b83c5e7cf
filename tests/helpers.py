import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sglang_wavefill import SparseCache
from sglang_wavefill.decode.launches import launch_of
from sglang_wavefill.decode.synthetic import POISON, SM_SCALE, ListShape, random_problem
from sglang_wavefill.decode.verdict import TOLERANCE, relative_error
from sglang_wavefill.kernels.primitives import INTERPRETED
from sglang_wavefill.kernels.sparse.launch import launch_balance, launch_sparse, scratch_for
from sglang_wavefill.kernels.sparse.v4_layout import page_bytes, write_tokens
from sglang_wavefill.planner.devices import SM90, SM120
from sglang_wavefill.planner.grid import Cut
from sglang_wavefill.planner.layers import Layer
from sglang_wavefill.planner.tables.entries import Entry
from sglang_wavefill.planner.variants import VARIANTS, variants_for

ROOT = Path(__file__).parent.parent
DEVICE = "cpu" if INTERPRETED else "cuda"
# Whether the kernel is the tuned one. Gluon has no interpreter.
KERNELS = [False] if INTERPRETED else [False, True]
ON_SM90 = not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0)
# Each variant that this card can run, and the plain kernel.
SPARSE_KERNELS = [
    "plain",
    *(name for name, v in VARIANTS.items() if not INTERPRETED and (ON_SM90 or not v.wgmma)),
]
CUTS = {
    "unsplit": Cut(),
    "uniform": Cut(4),
    "uniform+join": Cut(4, one_launch=True),
    "balanced": Cut(parts=5),
    "balanced+join": Cut(parts=5, one_launch=True),
}
each_cut = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)


def c4(heads):
    return Layer(heads, 128, 512, 4)


def tuned_entry(layer, batch, **changes):
    launch = {"variant": "mma8", "cut": Cut(2), "use_stock": False, "stock": "flashmla"}
    return Entry(**vars(layer), batch=batch, **{"us": {}, "stock_us": {}} | launch | changes)


def problem_of(window, extra=None, heads=4, pages=(256, 64), widths=(128, 512), seed=0):
    lists = [ListShape(*s) for s in zip(pages, widths, (window, extra), strict=True) if s[2]]
    return random_problem(heads, lists, DEVICE, seed)


def cache_of(values, indices, lengths, page_size=4):
    """A poisoned pool in which each slot of `values` holds 512 copies of its number."""
    size = (max(values) // page_size + 1, page_bytes(page_size))
    pages = torch.full(size, POISON, dtype=torch.uint8, device=DEVICE)
    rows = torch.tensor([*values.values()], device=DEVICE).float()[:, None].expand(-1, 512)
    write_tokens(pages, page_size, ints([*values]), rows)
    return SparseCache(pages, page_size, ints(indices), ints(lengths))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def zero_q(batch=1, heads=2):
    return torch.zeros(batch, heads, 512, dtype=torch.bfloat16, device=DEVICE)


def launch_for(kernel, cut, layout="v4"):
    """`plain wgmma16` is the plain kernel with that variant's tile."""
    *_, variant = kernel.replace("plain", "mma16").split()
    variants = {v.name: v for sm in (SM90, SM120) for v in variants_for(sm, 128, layout=layout)}
    return launch_of("plain" not in kernel, variants[variant], cut)


def launch(q, caches, sinks=None, *, kernel, cut=CUTS["unsplit"]):
    """One exact launch, with NaN in the output and the scratch, and a guard after the scratch."""
    how = launch_for(kernel, cut, caches[0].stored_as)
    out, scratch = q.new_full((*q.shape[:2], 512), math.nan), scratch_for(q, how)
    size = len(scratch.partials)
    guarded = scratch.partials.new_full((size + 4096,), POISON)
    scratch = replace(scratch, partials=guarded[:size])
    if cut.parts:
        launch_balance(caches, scratch.table, how)
    launch_sparse(q, caches, sinks, out, scratch, SM_SCALE, how)
    assert (guarded[size:] == POISON).all()
    assert scratch.counters is None or not scratch.counters.any()
    return out


def solve(problem, **how):
    return launch(problem.q, problem.caches, problem.sinks, **how)


def assert_matches(result, reference):
    assert result.shape == reference.shape
    assert relative_error(result, reference) <= TOLERANCE


def overlay(name):
    """A folder of packages that `scripts/test` installs, to put before the environment's own."""
    folder = Path(sys.prefix, "overlays", name)
    assert folder.is_dir(), f"{folder} is missing: run scripts/test"
    return folder


def run_python(*arguments, path=(), **variables):
    """A variable given as None is removed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (*path, ROOT)))} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=ROOT, capture_output=True, text=True, timeout=900, check=False,
    )  # fmt: skip
