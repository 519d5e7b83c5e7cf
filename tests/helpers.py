import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from sglang_wavefill import SparseCache
from sglang_wavefill.ops.common import selftest
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.selftest import POISON, TOLERANCE, relative_error
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.ops.sparse import dsa_layout, v4_layout
from sglang_wavefill.ops.sparse.config import V4_CONFIGS, LaunchConfig, SplitConfig, configs_for
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.launch import launch_balance, launch_sparse, scratch_for
from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, random_problem
from sglang_wavefill.ops.sparse.spec import TOKEN_BYTES, SparseSpec
from sglang_wavefill.planner.devices import SM90, SM120
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import DSA_RATIO
from sglang_wavefill.tables.entries.sparse import SparseEntry

ROOT = Path(__file__).parent.parent
DEVICE = "cpu" if INTERPRETED else "cuda"
# Whether the kernel is the tuned one. Gluon has no interpreter.
KERNELS = [False] if INTERPRETED else [False, True]
ON_SM90 = not torch.cuda.is_available() or torch.cuda.get_device_capability() == (9, 0)
# These name each config that this card can run, and the portable kernel, which logs call plain.
SPARSE_KERNELS = [
    "plain",
    *(name for name, v in V4_CONFIGS.items() if not INTERPRETED and (ON_SM90 or not v.wgmma)),
]
DSA_LAYOUTS = ("dsa", "dsa_bf16")
DSA_KERNELS = [(layout, "plain") for layout in DSA_LAYOUTS] + [
    (layout, config.name)
    for layout in DSA_LAYOUTS
    for config in configs_for(SM90 if ON_SM90 else SM120, 128, layout=layout)
    if not INTERPRETED
]
LAYOUTS_AND_KERNELS = [("v4", kernel) for kernel in SPARSE_KERNELS] + DSA_KERNELS
SPLITS = {
    "unsplit": SplitConfig(),
    "uniform": SplitConfig(4),
    "uniform+join": SplitConfig(4, one_launch=True),
    "balanced": SplitConfig(parts=5),
    "balanced+join": SplitConfig(parts=5, one_launch=True),
}
each_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)


def on_gpu(*cases):
    """Cases that would cost the interpreter seconds, and show it little that others do not."""
    return [] if INTERPRETED else [*cases]


def c4(heads):
    return SparseSpec(heads, 128, 512, 4)


def tuned_entry(spec, batch, **changes):
    launch = {"variant": "mma8", "cut": SplitConfig(2), "use_stock": False, "stock": "flashmla"}
    return SparseEntry(**vars(spec), batch=batch, **{"us": {}, "stock_us": {}} | launch | changes)


def problem_of(window, extra=None, heads=4, pages=(256, 64), widths=(128, 512), layout="v4"):
    lists = [ListShape(*s) for s in zip(pages, widths, (window, extra), strict=True) if s[2]]
    return random_problem(heads, lists, DEVICE, layout=layout)


def page_bytes(page_size, layout):
    return v4_layout.page_bytes(page_size) if layout == "v4" else page_size * TOKEN_BYTES[layout]


def write_tokens(pages, page_size, slots, rows, layout):
    (v4_layout if layout == "v4" else dsa_layout).write_tokens(pages, page_size, slots, rows)


def write_numbers(pages, page_size, values, layout):
    """Fills each slot of `values` with copies of its number."""
    slots, numbers = ints([*values]), torch.tensor([*values.values()], device=DEVICE).float()
    rows = numbers[:, None].expand(-1, key_dim(layout))
    if layout != "dsa":
        return write_tokens(pages, page_size, slots, rows, layout)
    # DSA's own scales are not powers of two, and would make results inexact.
    fp8, scales = (rows[:, :512] / 4).to(torch.float8_e4m3fn), rows.new_full((len(rows), 4), 4)
    pieces = [piece.view(torch.uint8) for piece in (fp8, scales, rows[:, 512:].bfloat16())]
    pages.view(-1, TOKEN_BYTES[layout])[slots.long()] = torch.cat(pieces, 1)


def cache_of(values, indices, lengths, layout="v4"):
    """A poisoned pool in which each slot of `values` holds copies of its number."""
    size = (max(values) // 4 + 1, page_bytes(4, layout))
    pages = torch.full(size, POISON, dtype=torch.uint8, device=DEVICE)
    write_numbers(pages, 4, values, layout)
    return SparseCache(pages, 4, ints(indices), ints(lengths), layout.removesuffix("_bf16"))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def key_dim(layout):
    return 512 if layout == "v4" else 576


def zero_q(batch=1, heads=2, layout="v4"):
    return torch.zeros(batch, heads, key_dim(layout), dtype=torch.bfloat16, device=DEVICE)


def launch_for(kernel, split, layout="v4"):
    """Return a launch by name. `plain wgmma16` is the portable kernel with that config's tile."""
    *_, name = kernel.replace("plain", "mma16").split()
    configs = {v.name: v for sm in (SM90, SM120) for v in configs_for(sm, 128, layout=layout)}
    return any_launch(configs[name], split)


def any_launch(config, split):
    """A launcher takes its heads and batch from the tensors, so this spec and batch are unread."""
    return LaunchConfig(config, 1, SparseSpec(1, 0, layout=config.layout), 1, split)


def is_gluon(kernel):
    return "plain" not in kernel


def launch(q, caches, sinks=None, *, kernel, split=SPLITS["unsplit"], lse=None):
    """One exact launch, with NaN in the output and the scratch, and a guard after the scratch."""
    how = launch_for(kernel, split, caches[0].stored_as)
    out, scratch = q.new_full((*q.shape[:2], 512), math.nan), scratch_for(q, how)
    size = len(scratch.partials)
    guarded = scratch.partials.new_full((size + 4096,), POISON)
    scratch = replace(scratch, partials=guarded[:size])
    if split.parts:
        launch_balance(caches, scratch.schedule, how)
    launch_sparse(q, caches, sinks, out, scratch, SM_SCALE, how, is_gluon(kernel), lse=lse)
    assert (guarded[size:] == POISON).all()
    assert scratch.counters is None or not scratch.counters.any()
    return out


def solve(problem, **how):
    return launch(problem.q, problem.caches, problem.sinks, **how)


def checked(decoder, keys, use_gluon=not INTERPRETED):
    """The decoder, once it has checked the Gluon kernel, or the portable one even on a GPU."""
    with mock.patch.object(selftest, "INTERPRETED", not use_gluon):
        decoder.check(keys)
    assert decoder.use_gluon == use_gluon
    return decoder


def sparse_decoder(layout="v4", use_gluon=not INTERPRETED, heads=16, sms=None, **overrides):
    gpu = describe_gpu(device := torch.device(DEVICE), sms)
    # The portable kernel takes only its tile from a config, so one spares the others' compiles.
    configs = () if use_gluon else configs_for(gpu.architecture, heads, 16, layout)[:1]
    spec = SparseSpec(heads, 128, 512, 4 if layout == "v4" else DSA_RATIO, layout)
    options = {"gpu": gpu, "overrides": Overrides(**overrides), "configs": configs}
    decoder = SparseDecoder(spec, device, page_sizes=(256, 2), **options)
    return checked(decoder, [decoder.usual_key], use_gluon)


def run_layer(decoder, meta, problem):
    return decoder.run(meta, problem.q, problem.caches, sm_scale=SM_SCALE, sinks=problem.sinks)


def with_split(decoder, plan, split):
    return decoder.plan_with(replace(plan.launch, split=split)) if split else plan


def spec_of(problem, ratio=128):
    """DSA has no choice of ratio."""
    *window, extra = (cache.width for cache in problem.caches)
    layout = problem.caches[0].stored_as
    ratio = ratio if layout == "v4" else DSA_RATIO
    return SparseSpec(problem.q.shape[1], sum(window), extra, ratio, layout)


def assert_matches(result, reference):
    assert result.shape == reference.shape
    assert relative_error(result, reference) <= TOLERANCE


def assert_lse_matches(lse, reference, tolerance=1e-3):
    """Infinities must be in the same places. Float32 cannot hold a huge value to the tolerance."""
    lse, finite = lse.double(), reference.isfinite()
    assert torch.equal(lse.isfinite(), finite) and torch.equal(lse[~finite], reference[~finite])
    torch.testing.assert_close(lse[finite], reference[finite], atol=tolerance, rtol=3e-7)


def assert_splitting_costs_little(unsplit, split, reference):
    least = (unsplit.double() - reference).norm()
    for result in split:
        assert (result.double() - reference).norm() <= 1.05 * least


def overlay(name):
    """A folder of packages that `scripts/test` installs, to put before the environment's own."""
    folder = Path(sys.prefix, "overlays", name)
    assert folder.is_dir(), f"{folder} is missing: run scripts/test --all"
    return folder


def run_python(*arguments, path=(), **variables):
    """`path` goes before this process's own. A variable given as None is removed."""
    folders = filter(None, (*path, ROOT, os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=ROOT, capture_output=True, text=True, timeout=900, check=False,
    )  # fmt: skip


def run_in_release(folder, overlays, only="", **variables):
    """`only` selects tests, as pytest's `-k` does."""
    done = run_python(
        *("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", only, folder),
        path=[*map(overlay, overlays), ROOT / "tests/stand_ins"],
        TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="", **variables,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
