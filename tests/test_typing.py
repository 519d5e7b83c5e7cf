"""A user's program gets the right types from the package."""

import pytest

from tests.helpers import run_python

PROGRAM = """
from typing import assert_type

from torch import Tensor

import sglang_wavefill as w


def step(t: Tensor, flag: bool) -> None:
    assert_type(w.gqa_decode(t, t, t, t, t, k_scale=t), Tensor)
    assert_type(w.gqa_decode(t, t, t, t, t, return_lse=False), Tensor)
    assert_type(w.gqa_decode(t, t, t, t, t, return_lse=flag), Tensor | tuple[Tensor, Tensor])
    state = w.mla_decode(t, t, block_table=t, seq_lens=t, sm_scale=0.1, return_lse=True)
    assert_type(w.merge_states(*state, *state), tuple[Tensor, Tensor])
    caches = [w.SparseCache(w.pack_pages(t, 64), 64, t, t)]
    assert_type(w.sparse_decode(t, caches, sm_scale=0.1), Tensor)
    assert_type(w.indexer_logits(t, t, t, t, t), Tensor)

    dense = w.DenseDecoder(w.DenseSpec(8, 2, 128, 128), "cuda")
    meta = dense.prepare(dense.plan(2), t, t)
    assert_type(dense.run(meta, t, t, t), Tensor)
    assert_type(dense.run(meta, t, t, t, return_lse=True), tuple[Tensor, Tensor])
    sparse = w.SparseDecoder([w.SparseSpec(16, 128)], t.device, selftest=False)
    assert_type(sparse.run(sparse.prepare(sparse.plan(2), caches), t, caches, sm_scale=1), Tensor)
    scorer = w.IndexerScorer(w.IndexerSpec(64), "cuda")
    assert_type(scorer.run(scorer.prepare(scorer.plan(2), t, t), t, t, t), Tensor)

    # Under --strict, an ignore that hides no error is itself one.
    w.mla_decode(t, t, t, t)  # type: ignore[call-overload]
    w.gqa_decode(t, t, t, t, t, softmax_scale=0.1)  # type: ignore[call-overload]
    sparse.run(meta, t, caches, sm_scale=1)  # type: ignore[call-overload]
    w.gqa_decoder  # type: ignore[attr-defined]
"""


@pytest.mark.full
@pytest.mark.host_only
def test_a_users_program_type_checks(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = run_python("-m", "mypy", program)
    assert done.returncode == 0, done.stdout + done.stderr
