"""The public function: what it accepts, and what it refuses by name."""

import math
import re
from dataclasses import replace

import pytest
import torch

from sglang_wavefill import sparse_decode
from sglang_wavefill.ops.sparse import functions
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import SM_SCALE
from tests.helpers import assert_matches, problem_of, run_python


def decode(problem, **changes):
    arguments = {"q": problem.q, "caches": problem.caches, "sinks": problem.sinks}
    return sparse_decode(**arguments | {"sm_scale": SM_SCALE} | changes)


@pytest.mark.parametrize("nsplit", [None, 1, 3, 10**9])
def test_planned_and_pinned_splits(nsplit):
    problem = problem_of((128, 3, 0), (200, 0, 0))
    assert_matches(decode(problem, nsplit=nsplit), problem.reference())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_result_has_the_dtype_of_q(dtype):
    problem = problem_of((70,), (40,))
    result = decode(problem, q=problem.q.to(dtype), sinks=problem.sinks.to(dtype), nsplit=2)
    assert result.dtype == dtype
    assert_matches(result, problem.reference())


def test_padded_heads_are_neither_read_nor_written():
    problem = problem_of((70, 9), (40, 0), heads=5)
    q, out = (problem.q.new_full((2, 64, 512), math.nan) for _ in range(2))
    q[:, :5] = problem.q
    for nsplit in (1, 2):
        result = decode(problem, q=q[:, :5], out=out[:, :5], nsplit=nsplit)
        assert result.data_ptr() == out.data_ptr() and out[:, 5:].isnan().all()
        assert_matches(result, problem.reference())


def test_out_may_interleave_its_requests_and_heads():
    problem = problem_of((70, 9), heads=3)
    out = problem.q.new_empty(9 * 512).as_strided((2, 3, 512), (3 * 512, 2 * 512, 1))
    assert_matches(decode(problem, out=out), problem.reference())
    with pytest.raises(ValueError, match="overlap"):
        decode(problem, out=out.as_strided((2, 3, 512), (3 * 512 + 1, 2 * 512, 1)))


def test_a_balanced_call_makes_its_own_schedule(monkeypatch):
    real, split = functions.cheapest_launch, SplitConfig(parts=5)
    monkeypatch.setattr(
        functions, "cheapest_launch", lambda *a, **k: replace(real(*a, **k), split=split)
    )
    problem = problem_of((9, 0, 9), (300, 0, 1))
    assert_matches(decode(problem, q=problem.q.float()), problem.reference())


def test_unpadded_pages_and_sliced_lists():
    problem = problem_of((9, 70, 30), pages=(3, 3))
    (cache,) = problem.caches
    pages = cache.pages[:, : 3 * 584].contiguous()
    sliced = replace(cache, pages=pages, indices=cache.indices[1:, :71], lengths=cache.lengths[1:])
    assert_matches(decode(problem, q=problem.q[1:], caches=[sliced]), problem.reference()[1:])


def test_no_requests_and_no_entries():
    problem = problem_of((3,))
    (cache,) = problem.caches
    nobody = replace(cache, indices=cache.indices[:0], lengths=cache.lengths[:0])
    assert decode(problem, q=problem.q[:0], caches=[nobody]).shape == (0, 4, 512)
    assert (decode(problem, caches=[replace(cache, indices=cache.indices[:, :0])]) == 0).all()


def with_cache(**change):
    def changes(p):
        return {
            "caches": [
                p.caches[0],
                replace(p.caches[1], **{k: f(p.caches[1]) for k, f in change.items()}),
            ]
        }

    return changes


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("q", lambda p: {"q": p.q[0]}),
        ("q", lambda p: {"q": p.q[..., :448]}),
        ("q", lambda p: {"q": p.q.double()}),
        ("q", lambda p: {"q": p.q.repeat(1, 33, 1)}),
        ("q", lambda p: {"q": p.q.repeat(1, 1, 2)[..., ::2]}),
        ("caches", lambda p: {"caches": []}),
        ("caches", lambda p: {"caches": p.caches * 2}),
        ("caches", lambda p: {"caches": p.caches[0]}),
        ("caches", lambda p: {"caches": [p.q]}),
        ("caches[1].layout", with_cache(layout=lambda c: "v5")),
        ("caches[1].pages", with_cache(layout=lambda c: "dsa")),
        ("caches[1].page_size", with_cache(page_size=lambda c: 0)),
        ("caches[1].pages", with_cache(page_size=lambda c: 128)),
        ("caches[1].pages", with_cache(pages=lambda c: c.pages.view(torch.int8))),
        ("caches[1].pages", with_cache(pages=lambda c: c.pages[:, 1:])),
        ("caches[1].pages", with_cache(pages=lambda c: c.pages.to("meta"))),
        ("caches[1].indices", with_cache(indices=lambda c: c.indices.long())),
        ("caches[1].indices", with_cache(indices=lambda c: c.indices[:1])),
        ("caches[1].lengths", with_cache(lengths=lambda c: c.lengths[:, None])),
        ("caches[1].lengths", with_cache(lengths=lambda c: c.lengths.repeat(2)[::2])),
        ("caches[1].lengths", with_cache(lengths=lambda c: [1, 2])),
        ("sinks", lambda p: {"sinks": p.sinks[:3]}),
        ("out", lambda p: {"out": p.q.float()}),
        ("out", lambda p: {"out": p.q[:1]}),
        ("out", lambda p: {"out": p.q[:, :1].expand_as(p.q)}),
        ("nsplit", lambda p: {"nsplit": 0}),
        ("nsplit", lambda p: {"nsplit": 2.5}),
        ("sm_scale", lambda p: {"sm_scale": math.nan}),
    ],
)
def test_a_bad_argument_is_named(name, changes):
    problem = problem_of((5, 7), (3, 3))
    with pytest.raises(ValueError, match=f"^{re.escape(name)} "):
        decode(problem, **changes(problem))


@pytest.mark.host_only
def test_cpu_tensors_need_the_interpreter():
    code = (
        "from sglang_wavefill import sparse_decode\n"
        "from sglang_wavefill.ops.sparse.reference import *\n"
        "p = random_problem(2, [ListShape(4, 8, [3])], 'cpu')\n"
        "sparse_decode(p.q, p.caches, sm_scale=1.0)"
    )
    last_line = run_python("-c", code, TRITON_INTERPRET=None).stderr.splitlines()[-1]
    assert "InvalidArgument: q " in last_line and "TRITON_INTERPRET=1" in last_line
