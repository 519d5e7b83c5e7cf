"""The start-up check, and the decoder that an engine holds."""

from dataclasses import replace

import pytest
import torch

from sglang_wavefill.engines.common.report import PlanLog
from sglang_wavefill.engines.common.sparse import SparseLayerRunner
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common import selftest as common_selftest
from sglang_wavefill.ops.sparse import selftest as sparse_selftest
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.ops.sparse.reference import SM_SCALE
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import (
    DEVICE,
    DSA_LAYOUTS,
    KERNELS,
    assert_matches,
    on_gpu,
    problem_of,
    run_layer,
    sparse_decoder,
    spec_of,
    with_split,
)

C4 = SparseSpec(heads=2, window=128, capacity=512, ratio=4)


def build(**overrides):
    options = {"gpu": GPUS["h100"], "overrides": Overrides(**overrides), "page_sizes": (256, 64, 2)}
    decoder = SparseDecoder(C4, DEVICE, **options)
    decoder.check([decoder.usual_key])
    return decoder


def unchecked(**overrides):
    return SparseDecoder(C4, DEVICE, selftest=False, overrides=Overrides(**overrides))


def decode(decoder, plan, problem):
    return run_layer(decoder, decoder.prepare(plan, problem.caches), problem)


@pytest.mark.full
@pytest.mark.parametrize("use_gluon", KERNELS)
@pytest.mark.parametrize("layout", ["v4", *on_gpu(*DSA_LAYOUTS)])
def test_plans_for_a_wrong_sm_count_give_right_values(layout, use_gluon):
    problem = problem_of((128, 40, 0), (512, 9, 0), heads=2, layout=layout)
    serving, spec = sparse_decoder(layout, use_gluon, heads=2), spec_of(problem, ratio=4)
    assert 0 < serving.checked_error <= common_selftest.TOLERANCE
    splits = set()
    for sms in (1, 7, 48, 188, 1000):
        plan = plan_sparse(replace(serving.gpu, sms=sms), spec, 3, configs=serving.configs)
        splits.add(plan.nsplit)
        assert_matches(decode(serving, plan, problem), problem.reference())
    assert len(splits) > 1


def test_scratch_belongs_to_an_instance_and_is_bounded():
    first, second = unchecked(), unchecked(nsplit=256)
    assert first.scratch.data_ptr() != second.scratch.data_ptr()
    assert first.counters.data_ptr() != second.counters.data_ptr()
    assert first.scratch.nbytes == second.scratch.nbytes == 32_640 * 1_032


@pytest.mark.full
def test_an_engine_reuses_a_schedule_only_within_a_step_and_a_plan(monkeypatch):
    monkeypatch.setattr(SparseDecoder, "check", lambda *_: None)
    monkeypatch.setattr(SparseDecoder, "_check_once", lambda *_: None)
    device, log = torch.device(DEVICE), PlanLog([])
    attention = SparseLayerRunner(
        [C4], device, GPUS["h100"], Overrides(), TunedTables(), (64,), log
    )
    three, four = (
        with_split(attention.decoder, attention.decoder.plan(2), SplitConfig(parts=parts))
        for parts in (3, 4)
    )
    first, second = problem_of((128, 4), (90, 0), heads=2), problem_of((3, 70), (0, 70), heads=2)
    for problem, plan, layer_id, step in (
        (first, three, 0, "a"),
        (second, three, 1, "b"),
        (first, three, 1, "b"),
        (second, four, 2, "b"),
    ):
        result = attention.run(
            plan, layer_id, step, problem.q, problem.caches, problem.sinks, SM_SCALE
        )
        assert_matches(result, problem.reference())


@pytest.mark.parametrize("use_gluon", KERNELS)
def test_layer_kinds_that_alternate_each_keep_their_own_plan_and_schedule(use_gluon):
    serving = sparse_decoder(use_gluon=use_gluon, heads=2)
    problems = {
        SparseSpec(2, 128): problem_of((128, 4), heads=2),
        C4: problem_of((3, 70), (0, 90), heads=2),
        SparseSpec(2, 128, 512, 128): problem_of((40, 0), (130, 0), heads=2),
    }
    plans = [with_split(serving, serving.plan(2, spec), SplitConfig(parts=3)) for spec in problems]
    assert [plan.spec for plan in plans] == [*problems]
    steps = [serving.prepare(plan, problems[plan.spec].caches) for plan in plans]
    for meta in steps * 2:
        problem = problems[meta.plan.spec]
        assert_matches(run_layer(serving, meta, problem), problem.reference())


def test_tensors_that_the_kernel_cannot_take_are_declined():
    problem, serving = problem_of((5,), (5,), heads=2), unchecked()
    for change in ({"q": problem.q.half()}, {"sinks": problem.sinks[:1]}):
        with pytest.raises(Unsupported):
            decode(serving, serving.plan(1), replace(problem, **change))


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


def losing_balanced_partitions(real, q, caches, sinks, out, scratch, scale, launch, use_gluon):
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
        losing_balanced_partitions,
    ],
)
def test_the_check_catches(fault, monkeypatch):
    real = sparse_selftest.launch_sparse
    monkeypatch.setattr(
        sparse_selftest, "launch_sparse", lambda *arguments, lse: fault(real, *arguments)
    )
    with pytest.raises(Unsupported, match="failed the start-up check: relative error"):
        build(force_ours=True)


@pytest.mark.full
def test_the_portable_kernel_stands_in_only_when_ours_are_forced(monkeypatch, caplog):
    real = sparse_selftest.launch_sparse

    def without_gluon(*arguments, lse):
        if arguments[-1]:
            raise ImportError("no module named gluon")
        return real(*arguments)

    monkeypatch.setattr(sparse_selftest, "launch_sparse", without_gluon)
    monkeypatch.setattr(common_selftest, "INTERPRETED", False)
    with pytest.raises(Unsupported, match="does not compile or launch: ImportError: no module"):
        build()
    assert not build(force_ours=True).use_gluon
    (warning,) = caplog.messages
    assert "plain kernel" in warning and "no module named gluon" in warning
