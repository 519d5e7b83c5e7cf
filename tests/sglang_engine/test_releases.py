"""Runs `in_release/` against each SGLang release's real Python, without its binaries."""

from pathlib import Path

import pytest

from tests.helpers import run_in_release

OVERLAYS = {
    "0.5.17": ("sglang-0.5.17", "triton-3.6"),
    "0.5.23": ("sglang-0.5.23", "transformers-5.19"),
    "1.0.1": ("sglang-1.0.1", "transformers-5.19"),
}


@pytest.mark.parametrize("release", OVERLAYS)
def test_release(release):
    run_in_release(
        Path(__file__).with_name("in_release"), OVERLAYS[release], EXPECTED_SGLANG=release
    )
