"""Runs `in_release/` against each vLLM release's real Python, without its GPU binaries."""

from pathlib import Path

import pytest

from sglang_wavefill.engines.vllm.support import TESTED_RELEASES
from tests.helpers import run_in_release

# Each test of the Rust front end starts a server, so only the newest release runs them all.
SELECTIONS = {
    "0.26.0": "not test_rust_front_end or test_each_replica",
    "0.35.0": "not test_rust_front_end",
}


@pytest.mark.parametrize("release", TESTED_RELEASES)
def test_release(release, tmp_path):
    overlays = f"vllm-{release}", "triton-3.6" if release == "0.26.0" else "transformers-5.19"
    run_in_release(
        Path(__file__).with_name("in_release"), overlays, SELECTIONS.get(release, ""),
        EXPECTED_VLLM=release, VLLM_CACHE_ROOT=tmp_path, VLLM_NO_USAGE_STATS=1,
    )  # fmt: skip
