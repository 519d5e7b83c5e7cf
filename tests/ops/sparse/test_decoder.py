"""The start-up check, and the decoder that an engine holds."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common import selftest as verdict
from sglang_wavefill.ops.sparse import selftest as check
from sglang_wavefill.ops.sparse.api import SparseDecoder
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.ops.sparse.reference import SM_SCALE
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import (
    DEVICE,
    DSA_LAYOUTS,
    KERNELS,
    assert_matches,
    on_gpu,
    problem_of,
    sparse_decoder,
    spec_of,
)

C4 = SparseSpec(heads=2, window=128, capacity=512, ratio=4)


def build(**overrides):
    return SparseDecoder(
        GPUS["h100"], torch.device(DEVICE), 2, (256, 64, 2), Overrides(**overrides)
    )


@pytest.mark.full
@pytest.mark.parametrize("use_gluon", KERNELS)
@pytest.mark.parametrize("layout", ["v4", *on_gpu(*DSA_LAYOUTS)])
def test_plans_for_a_wrong_sm_count_give_right_values(layout, use_gluon):
    problem = problem_of((128, 40, 0), (512, 9, 0), heads=2, layout=layout)
    serving, spec = sparse_decoder(layout, use_gluon, heads=2), spec_of(problem, ratio=4)
    assert 0 < serving.checked_error <= verdict.TOLERANCE
    splits = set()
    for sms in (1, 7, 48, 188, 1000):
        launch = plan_sparse(replace(serving.gpu, sms=sms), spec, 3, configs=serving.configs).launch
        splits.add(launch.nsplit)
        result = serving.decode(launch, problem.q, problem.caches, problem.sinks, SM_SCALE)
        assert_matches(result, problem.reference())
    assert len(splits) > 1


@pytest.mark.full
def test_scratch_belongs_to_an_instance_and_is_bounded():
    first, second = build(), build(nsplit=256)
    assert first.scratch.data_ptr() != second.scratch.data_ptr()
    assert first.counters.data_ptr() != second.counters.data_ptr()
    assert first.scratch.nbytes == second.scratch.nbytes == 32_640 * 1_032


@pytest.mark.full
def test_a_schedule_is_reused_only_if_promised_and_made_for_that_grid():
    serving = build()
    launch = replace(serving.plan(C4, 2).launch, split=SplitConfig(parts=3))
    first, second = problem_of((128, 4), (90, 0), heads=2), problem_of((3, 70), (0, 70), heads=2)
    for problem, launch_now, promised in (
        (first, launch, True),
        (second, launch, False),
        (first, replace(launch, split=SplitConfig(parts=4)), True),
    ):
        arguments = (problem.q, problem.caches, problem.sinks, SM_SCALE, promised)
        assert_matches(serving.decode(launch_now, *arguments), problem.reference())


@pytest.mark.parametrize("use_gluon", KERNELS)
def test_layer_kinds_that_alternate_each_keep_their_own_plan_and_schedule(use_gluon):
    serving = sparse_decoder(use_gluon=use_gluon, heads=2)
    problems = {
        SparseSpec(2, 128): problem_of((128, 4), heads=2),
        C4: problem_of((3, 70), (0, 90), heads=2),
        SparseSpec(2, 128, 512, 128): problem_of((40, 0), (130, 0), heads=2),
    }
    launches = [
        replace(serving.plan(spec, 2).launch, split=SplitConfig(parts=3)) for spec in problems
    ]
    assert [launch.spec for launch in launches] == [*problems]
    for launch in launches * 2:
        problem = problems[launch.spec]
        result = serving.decode(launch, problem.q, problem.caches, problem.sinks, SM_SCALE, True)
        assert_matches(result, problem.reference())


@pytest.mark.full
def test_tensors_that_the_check_did_not_cover_are_declined():
    problem, serving = problem_of((5,), (5,), heads=2), build()
    for q, sinks in ((problem.q.half(), problem.sinks), (problem.q, problem.sinks[:1])):
        with pytest.raises(Unsupported):
            serving.decode(serving.plan(C4, 1).launch, q, problem.caches, sinks, SM_SCALE)


def ignoring_sinks(real, q, caches, sinks, *rest):
    return real(q, caches, None, *rest)


def clamping_missing_keys(real, q, caches, *rest):
    return real(q, [replace(c, indices=c.indices.clamp_min(0)) for c in caches], *rest)


def ignoring_lengths(real, q, caches, *rest):
    return real(q, [replace(c, lengths=c.lengths + 1000) for c in caches], *rest)


def dirtying_an_empty_row(real, q, caches, sinks, out, *rest):
    kernels = real(q, caches, sinks, out, *rest)
    out[1, 0, 0] = 1e-20
    return kernels


def skipping_the_widest_merge(real, q, caches, sinks, out, scratch, scale, launch, use_gluon):
    out = out.clone() if launch.merge_chunk == 32 else out
    return real(q, caches, sinks, out, scratch, scale, launch, use_gluon)


def never_joining(real, q, caches, sinks, out, scratch, scale, launch, use_gluon):
    if launch.split.one_launch:
        scratch.counters.fill_(1000)
    return real(q, caches, sinks, out, scratch, scale, launch, use_gluon)


def losing_balanced_parts(real, q, caches, sinks, out, scratch, scale, launch, use_gluon):
    halved = replace(launch, split=replace(launch.split, parts=launch.split.parts // 2))
    return real(q, caches, sinks, out, scratch, scale, halved, use_gluon)


@pytest.mark.full(sample=2)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter meets the poison.
@pytest.mark.parametrize(
    "fault",
    [
        ignoring_sinks,
        clamping_missing_keys,
        ignoring_lengths,
        dirtying_an_empty_row,
        skipping_the_widest_merge,
        never_joining,
        losing_balanced_parts,
    ],
)
def test_the_check_catches(fault, monkeypatch):
    real = check.launch_sparse
    monkeypatch.setattr(check, "launch_sparse", lambda *arguments: fault(real, *arguments))
    with pytest.raises(Unsupported, match="failed the start-up check: relative error"):
        build(force_ours=True)


@pytest.mark.full
def test_the_plain_kernel_stands_in_only_when_ours_are_forced(monkeypatch, caplog):
    real = check.launch_sparse

    def without_gluon(*arguments):
        if arguments[-1]:
            raise ImportError("no module named gluon")
        return real(*arguments)

    monkeypatch.setattr(check, "launch_sparse", without_gluon)
    monkeypatch.setattr(verdict, "INTERPRETED", False)
    with pytest.raises(Unsupported, match="does not compile or launch: ImportError: no module"):
        build()
    assert not build(force_ours=True).use_gluon
    (warning,) = caplog.messages
    assert "plain kernel" in warning and "no module named gluon" in warning
