"""Runs `in_release/` against each SGLang release's real Python, without its binaries."""

from pathlib import Path

import pytest

from tests.helpers import overlay, run_python

HERE = Path(__file__).parent
OVERLAYS = {
    "0.5.17": ("sglang-0.5.17", "triton-3.6"),
    "0.5.23": ("sglang-0.5.23", "transformers-5.19"),
    "1.0.1": ("sglang-1.0.1", "transformers-5.19"),
}


@pytest.mark.parametrize("release", OVERLAYS)
def test_release(release):
    done = run_python(
        *("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "in_release"),
        path=[*map(overlay, OVERLAYS[release]), HERE / "stand_ins"],
        EXPECTED_SGLANG=release,
        TRITON_INTERPRET=1,
        CUDA_VISIBLE_DEVICES="",
    )
    assert done.returncode == 0, done.stdout + done.stderr
