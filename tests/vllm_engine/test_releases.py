"""Runs `in_release/` against each vLLM release's real Python, without its binaries."""

from pathlib import Path

import pytest

from tests.helpers import run_in_release

OVERLAYS = {
    "0.26.0": ("vllm-0.26.0", "triton-3.6"),
    "0.35.0": ("vllm-0.35.0", "transformers-5.19"),
}


@pytest.mark.parametrize("release", OVERLAYS)
def test_release(release, tmp_path):
    run_in_release(
        Path(__file__).with_name("in_release"), OVERLAYS[release],
        EXPECTED_VLLM=release, VLLM_CACHE_ROOT=tmp_path, VLLM_NO_USAGE_STATS=1,
    )  # fmt: skip
