"""Runs `in_release/` against each SGLang release's real Python, without its GPU binaries."""

from pathlib import Path

import pytest

from sglang_wavefill.engines.sglang.support import TESTED_RELEASES
from tests.helpers import run_in_release

IN_FULL = ("0.5.17", "0.5.23", "1.0.1")
# The releases between those get the tests of what changed among them: how arguments are resolved,
# V4's pool and model, the scheduler's status and roles, and one decode of each other kind of model.
IN_BETWEEN = (
    "test_this_is_the_release",
    "test_launches and not before_plugins_load",
    "test_status",
    "test_the_window_is_read",
    "test_decode_is_ours_and_prefill_is_stock",
    "test_dsa and test_a_layer_matches_the_reference and flashmla_kv",
    "test_it_is_still_the_stock_class",
    "test_the_indexer_chooses_no_keys",
    "test_v41",
    "test_sparse_baselines and flashinfer and not test_dsa",
    "test_the_digest",
    "test_every_piece_runs and DECODE",
    "test_a_mode_that_it_does_not_know",
)
# The quick tier takes each kind of model from the flag to a checked result.
SLICE = (
    "test_this_is_the_release",
    "test_the_flag_leaves_the_engines_own_choices",
    "test_the_window_is_read",
    "test_decode_is_ours_and_prefill_is_stock",
    "test_dsa and test_a_layer_matches_the_reference and flashmla_kv",
    "test_it_is_still_the_stock_class",
    "test_mla_with_its_rope_columns",
    "test_dense_verify and test_an_fp8_cache",
    "test_plans_reach_server_info",
    "test_a_piece_works_among_stock_ones and wo_a",
)


def run(release, selections):
    newer = tuple(map(int, release.split("."))) >= (0, 5, 22)
    overlays = f"sglang-{release}", "transformers-5.19" if newer else "triton-3.6"
    only = " or ".join(selections)
    run_in_release(Path(__file__).with_name("in_release"), overlays, only, EXPECTED_SGLANG=release)


def test_a_slice_of_the_newest_release():
    run(TESTED_RELEASES[-1], SLICE)


@pytest.mark.full
@pytest.mark.parametrize("release", TESTED_RELEASES)
def test_release(release):
    run(release, () if release in IN_FULL else IN_BETWEEN)
