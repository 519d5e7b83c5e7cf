"""Runs `in_release/` against each vLLM release's real Python, without its GPU binaries."""

from pathlib import Path

import pytest

from sglang_wavefill.engines.vllm.support import TESTED_RELEASES
from tests.helpers import run_in_release

# Each test of the Rust front end starts a server, so only the newest release runs them all.
SELECTIONS = {
    "0.26.0": "(not test_rust_front_end or test_each_replica) and not test_v41",  # It lacks V4.1.
    "0.35.0": "not test_rust_front_end",
}
# The quick tier takes each kind of model from the flag to a checked result.
SLICE = (
    "test_this_is_the_expected_release",
    "test_the_flag_leaves_the_choice",
    "test_gqa_matches_the_reference",
    "test_mla_matches_the_reference",
    "test_each_kind_of_layer_matches_the_reference and MLAAttention-8",
    "test_dsa_matches_the_reference and default",
    "test_an_active_server_logs",
    "test_arguments_are_read_as_vllm_reads_them",
)


def run(release, only, tmp_path):
    overlays = f"vllm-{release}", "triton-3.6" if release == "0.26.0" else "transformers-5.19"
    run_in_release(
        Path(__file__).with_name("in_release"), overlays, only,
        EXPECTED_VLLM=release, VLLM_CACHE_ROOT=tmp_path, VLLM_NO_USAGE_STATS=1,
    )  # fmt: skip


def test_a_slice_of_the_newest_release(tmp_path):
    run(TESTED_RELEASES[-1], " or ".join(SLICE), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("release", TESTED_RELEASES)
def test_release(release, tmp_path):
    run(release, SELECTIONS.get(release, ""), tmp_path)
