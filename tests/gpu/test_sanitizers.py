"""The kernels under `compute-sanitizer`. docs/testing.md has the findings."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SPARSE_KERNELS, SPLITS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SPARSE_FOLDER = "sglang_wavefill/ops/sparse/kernels"
# One consumer thread releases a stage for all, after their barrier. racecheck does not follow
# that, so it also watches a build in which each thread does. That build is 2% slower.
EACH_THREAD_RELEASES = {
    "mbarrier.init(empty.index(stage), count=1)": (
        "mbarrier.init(empty.index(stage), count=32 * gl.num_warps())"
    ),
    "mbarrier.arrive(barriers.empty.index(state.stage))": (
        "async_copy.mbarrier_arrive(barriers.empty.index(state.stage), increment_count=False)"
    ),
}
INDEXER = "ops/indexer/test_logits.py::test_every_tiling_matches_the_reference"
DSA = "ops/sparse/test_dsa.py::test_ragged_empty_and_padded_rows_match_the_reference"
VERIFY = "ops/dense/test_verify.py::test_each_draft_token_matches_the_reference"
BLOCK = "ops/block/test_pieces.py::test_every_tile_matches_the_reference"


def watch(tool, module, root, variables):
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0"]
    command += ["--kernel-name", "regex=score_|attend_|dense_|merge_|balance_|project_|_streams"]
    command += [sys.executable, "-m", *module]
    done = subprocess.run(
        command, cwd=root, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    report = done.stdout + done.stderr
    assert done.returncode == 0, report  # The program's own: findings leave it alone.
    return report


def sanitize(tool, kernels, root=ROOT, **variables):
    report = watch(tool, ["tests.gpu.every_launch", *kernels], root, variables)
    assert f"{len(kernels) * len(SPLITS)} launches matched" in report, report
    return report


def sanitize_test(tool, test, root=ROOT, **variables):
    # Other plugins take long to import, and these tests need none.
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    report = watch(tool, ["pytest", "--quiet", f"tests/{test}"], root, variables)
    assert re.search(r"^\d+ passed\b", report, re.M), report
    return report


def races_in_our_buffers(report):
    """The files of each. The kernel's own body touches only Triton's word of partition states."""
    functions = ast.parse((ROOT / SPARSE_FOLDER / "attention.py").read_text()).body
    (body,) = (f for f in functions if getattr(f, "name", "") == "attend_gluon")
    tritons = {("attention.py", str(line)) for line in range(body.lineno, body.end_lineno + 1)}
    races = [{*re.findall(r"in (\w+\.py):(\d+)", race)} for race in report.split("Race report")[1:]]
    assert f"RACECHECK SUMMARY: {len(races)} hazard" in report and all(races), report
    return [{file for file, _ in race} for race in races if not race <= tritons]


def test_memcheck_is_clean():
    report = sanitize("memcheck", SPARSE_KERNELS, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ERROR SUMMARY: 0 errors" in report


@pytest.mark.parametrize("test", [INDEXER, DSA, VERIFY, BLOCK])
def test_memcheck_is_clean_on_the_other_families(test):
    report = sanitize_test("memcheck", test, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "ERROR SUMMARY: 0 errors" in report


@pytest.mark.parametrize("test", [INDEXER, VERIFY])
def test_racecheck_is_clean_on_the_indexer_and_dense_verify(test):
    assert "RACECHECK SUMMARY: 0 hazards" in sanitize_test("racecheck", test)


def test_racecheck_is_clean_on_the_portable_kernel_the_schedule_and_the_merges():
    assert "RACECHECK SUMMARY: 0 hazards" in sanitize("racecheck", ["plain"])


def test_racecheck_finds_nothing_among_the_attending_warps():
    races = races_in_our_buffers(sanitize("racecheck", SPARSE_KERNELS[1:]))
    assert all("producer.py" in files for files in races), races


@pytest.mark.parametrize(("run", "what"), [(sanitize, SPARSE_KERNELS[1:]), (sanitize_test, DSA)])
def test_racecheck_finds_nothing_in_the_pipeline_when_it_can_follow_releases(tmp_path, run, what):
    for package in ("sglang_wavefill", "tests"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for file in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)
    pipeline = tmp_path / SPARSE_FOLDER / "pipeline.py"
    for old, new in EACH_THREAD_RELEASES.items():
        assert old in pipeline.read_text()
        pipeline.write_text(pipeline.read_text().replace(old, new))
    assert races_in_our_buffers(run("racecheck", what, tmp_path)) == []
