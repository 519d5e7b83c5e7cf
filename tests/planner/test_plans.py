import dataclasses
import math
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.ops.sparse.config import (
    BLOCK_HS,
    V4_CONFIGS,
    LaunchConfig,
    SplitConfig,
    configs_for,
)
from sglang_wavefill.ops.sparse.cost import divide, estimate_cost
from sglang_wavefill.ops.sparse.plan import (
    candidate_launches,
    cheapest_launch,
    cost_of_overrides,
    plan_sparse,
)
from sglang_wavefill.ops.sparse.spec import Contexts, Lengths, SparseSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import c4, run_python

H100, RTX = GPUS["h100"], GPUS["rtx-pro-6000"]
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
gpus = st.builds(replace, st.sampled_from([*GPUS.values()]), sms=st.integers(1, 1000))
head_counts, batches = st.integers(1, 128), st.integers(1, 1024)
specs = st.one_of(
    st.builds(SparseSpec, head_counts, st.just(128)),
    st.builds(SparseSpec, head_counts, st.just(128), st.sampled_from([512, 1024]), st.just(4)),
    st.builds(SparseSpec, head_counts, st.just(128), st.integers(1, 131_072), st.just(128)),
)
any_overrides = st.builds(
    Overrides,
    nsplit=st.none() | st.integers(1, 256),
    target_ctas=st.none() | st.integers(1, 65_536),
    block_h=st.none() | st.sampled_from(BLOCK_HS),
)


@seeded
@given(gpus, specs, batches, any_overrides)
def test_every_plan_is_legal_and_adds_up(gpu, spec, batch, overrides):
    plan = plan_sparse(gpu, spec, batch, overrides)
    launch, split, sm90 = plan.launch, plan.launch.split, gpu.architecture.name == "sm90"
    assert launch.is_legal and launch.ctas_per_sm >= 1 and (sm90 or not launch.config.wgmma)
    assert launch.config.block_h == min(
        overrides.block_h or launch.config.block_h, 64 if sm90 else 32
    )
    parts = split.parts or split.whole + (batch - split.whole) * split.nsplit
    assert launch.ctas == parts * math.ceil(spec.heads / launch.config.block_h)
    slots = gpu.sms * launch.ctas_per_sm
    assert (plan.waves.count - 1) * slots < launch.ctas <= plan.waves.count * slots
    assert plan.waves.utilization == pytest.approx(launch.ctas / (plan.waves.count * slots))
    assert 1 <= split.nsplit <= math.ceil(spec.max_keys / 32) and split.tiles_per_split >= 1
    assert 0 < plan.cost.working_ctas <= launch.ctas
    if overrides.nsplit or overrides.target_ctas:
        assert (split.parts, split.whole) == (0, 0)


@seeded
@given(gpus, specs, batches)
def test_every_candidate_fits_the_scratch_that_its_launch_needs(gpu, spec, batch):
    for launch in candidate_launches(gpu, spec, batch, configs_for(gpu.architecture, spec.heads)):
        rows = launch.split.partial_rows(batch)
        assert rows * spec.heads * (512 * 2 + 8) == launch.scratch_bytes
        assert rows * spec.heads <= 32_640


@seeded
@given(gpus, st.integers(1, 16), st.integers(1, 48), st.integers(1, 20))
def test_no_pin_is_predicted_to_beat_the_planner_by_much(gpu, heads, batch, nsplit):
    """An override may be an uneven split, whose cost the planner does not estimate."""
    assert cost_of_overrides(gpu, c4(heads), batch, Overrides(nsplit=nsplit)) >= 0.97


@pytest.mark.parametrize(
    ("batch", "ctas", "speed_up"), [(48, 288, 1), (64, 256, 4 / 3), (80, 320, 1), (96, 384, 1.125)]
)
def test_the_motivating_deployment(batch, ctas, speed_up):
    at_256, at_512 = (
        plan_sparse(RTX, c4(64), batch, Overrides(target_ctas=target, block_h=32, ctas_per_sm=1))
        for target in (256, 512)
    )
    assert at_256.launch.ctas == ctas
    slow, fast = (plan.waves.count / plan.launch.nsplit for plan in (at_256, at_512))
    assert slow / fast == pytest.approx(speed_up)


def test_one_cta_past_a_wave_costs_a_wave_unless_the_tail_is_split():
    def waves_us(batch, **split):
        launch = LaunchConfig(V4_CONFIGS["mma16"], 1, c4(16), batch, SplitConfig(**split))
        return estimate_cost(RTX, launch, Lengths(640, 640)).waves_us

    assert waves_us(189) == pytest.approx(2 * waves_us(188)) == pytest.approx(2 * waves_us(100))
    assert waves_us(189, nsplit=20, whole=188) < 1.3 * waves_us(188)
    split = plan_sparse(RTX, c4(16), 192).launch.split
    assert split.whole == 188 or split.parts == 188


def test_the_plan_follows_the_sm_count_and_the_compiled_residency():
    few, many = (plan_sparse(replace(H100, sms=sms), c4(16), 24).launch for sms in (48, 132))
    assert few.nsplit < many.nsplit
    config = V4_CONFIGS["mma16"]
    bulky = replace(config, resource_usage=replace(config.resource_usage, shared_bytes=200_000))
    assert plan_sparse(H100, c4(16), 80, configs=(config,)).launch.ctas > 132
    assert plan_sparse(H100, c4(16), 80, configs=(bulky,)).launch.ctas_per_sm == 1


@pytest.mark.parametrize("gpu", [H100, RTX], ids=str)
@pytest.mark.parametrize("batch", [8, 64, 96, 136, 256])
def test_a_c128_plan_spreads_one_long_request(gpu, batch):
    spec = V4_MODELS["deepseek-v4-flash"].specs(4)[2]
    launch = plan_sparse(gpu, spec, batch).launch
    work = divide(launch, spec.lengths_at(Contexts(4096, 1 << 20)))
    assert work.max_segments >= 8


def test_a_call_alone_needs_no_counters():
    def ever_fuses_merge(alone):
        plan = partial(
            cheapest_launch, overrides=Overrides(), configs=(V4_CONFIGS["wgmma16"],), alone=alone
        )
        return any(plan(H100, c4(16), batch).split.one_launch for batch in range(8, 257, 8))

    assert ever_fuses_merge(alone=False) and not ever_fuses_merge(alone=True)


def test_a_batch_too_large_for_the_balanced_schedule_is_split_uniformly():
    spec = V4_MODELS["deepseek-v4-flash"].specs(4)[2]
    assert not any(
        g.split.parts for g in candidate_launches(H100, spec, 4_097, [V4_CONFIGS["mma16"]])
    )


def test_a_plan_is_frozen_and_explains_itself():
    plan = plan_sparse(H100, c4(16), 80, Overrides(nsplit=3), (V4_CONFIGS["mma16"],))
    assert "240 CTAs of mma16, which fill 91% of 1 wave(s) of 132 SMs x 2" in plan.explain()
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.launch = None


def test_no_sms_and_no_requests_are_refused():
    with pytest.raises(ValueError, match="sms"):
        replace(H100, sms=0)
    with pytest.raises(ValueError, match="batch"):
        plan_sparse(H100, c4(16), 0)


def test_planning_and_loading_the_plugin_import_no_torch():
    code = (
        "import sys, sglang_wavefill.engines.sglang.plugin\n"
        "from sglang_wavefill import waves\n"
        "from sglang_wavefill.cli.main import main\n"
        "status = main(['plan', '--gpu', 'h100'])\n"
        "sys.exit(status or 'torch' in sys.modules or 'triton' in sys.modules)"
    )
    assert run_python("-c", code).returncode == 0
