import dataclasses
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_wavefill.kernels.sparse.schedule import TILE
from sglang_wavefill.planner.cost import Grid, price
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.layers import TILE_KEYS, Layer, Lengths
from sglang_wavefill.planner.models import MODELS
from sglang_wavefill.planner.plan import Pins, cost_of_pins, plan_sparse
from sglang_wavefill.planner.variants import BLOCK_HS, VARIANTS
from tests.helpers import c4, run_python

H100, RTX = GPUS["h100"], GPUS["rtx-pro-6000"]
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
gpus = st.builds(replace, st.sampled_from([*GPUS.values()]), sms=st.integers(1, 1000))
head_counts, batches = st.integers(1, 128), st.integers(1, 1024)
layers = st.one_of(
    st.builds(Layer, head_counts, st.just(128)),
    st.builds(Layer, head_counts, st.just(128), st.sampled_from([512, 1024]), st.just(4)),
    st.builds(Layer, head_counts, st.just(128), st.integers(1, 131_072), st.just(128)),
)
any_pins = st.builds(
    Pins,
    nsplit=st.none() | st.integers(1, 256),
    target_ctas=st.none() | st.integers(1, 65_536),
    block_h=st.none() | st.sampled_from(BLOCK_HS),
)


@seeded
@given(gpus, layers, batches, any_pins)
def test_every_plan_is_legal_and_adds_up(gpu, layer, batch, pins):
    plan = plan_sparse(gpu, layer, batch, pins)
    assert 1 <= plan.nsplit <= layer.most_tiles and plan.tiles_per_split >= 1
    assert plan.block_h == (pins.block_h or plan.block_h)
    assert plan.ctas == batch * math.ceil(layer.heads / plan.block_h) * plan.nsplit
    slots = gpu.sms * plan.ctas_per_sm
    assert (plan.waves - 1) * slots < plan.ctas <= plan.waves * slots
    assert plan.utilization == pytest.approx(plan.ctas / (plan.waves * slots))
    assert 0 < plan.working_ctas <= plan.ctas
    needed = batch * layer.heads * plan.nsplit * 513 * 4 if plan.nsplit > 1 else 0
    assert needed == plan.scratch_bytes <= pins.scratch_limit <= 64 << 20


@seeded
@given(gpus, layers, batches)
def test_pinning_a_plans_own_target_gives_its_nsplit(gpu, layer, batch):
    plan = plan_sparse(gpu, layer, batch)
    pins = Pins(target_ctas=plan.target_ctas, block_h=plan.block_h)
    assert plan_sparse(gpu, layer, batch, pins).nsplit == plan.nsplit


@seeded
@given(gpus, st.integers(1, 16), st.integers(1, 48), st.integers(1, 20))
def test_no_pin_is_predicted_to_beat_the_planner(gpu, heads, batch, nsplit):
    assert cost_of_pins(gpu, c4(heads), batch, Pins(nsplit=nsplit)) >= 1 - 1e-9


@pytest.mark.parametrize(
    ("batch", "ctas", "speed_up"), [(48, 288, 1), (64, 256, 4 / 3), (80, 320, 1), (96, 384, 1.125)]
)
def test_the_motivating_deployment(batch, ctas, speed_up):
    at_256, at_512 = (
        plan_sparse(RTX, c4(64), batch, Pins(target_ctas=target, block_h=32, ctas_per_sm=1))
        for target in (256, 512)
    )
    assert at_256.ctas == ctas
    assert (at_256.waves / at_256.nsplit) / (at_512.waves / at_512.nsplit) == pytest.approx(
        speed_up
    )


def test_one_cta_past_a_wave_costs_a_wave():
    def waves_us(batch):
        return price(RTX, Grid(VARIANTS[1], 1, batch, 16, 1, 1), Lengths(20, 20)).waves_us

    assert waves_us(189) == pytest.approx(2 * waves_us(188)) == pytest.approx(2 * waves_us(100))


def test_the_plan_follows_the_sm_count_and_the_compiled_residency():
    assert (
        plan_sparse(replace(H100, sms=48), c4(16), 24).nsplit < plan_sparse(H100, c4(16), 24).nsplit
    )
    variant = VARIANTS[1]
    bulky = replace(variant, footprint=replace(variant.footprint, shared_bytes=200_000))
    assert plan_sparse(H100, c4(16), 80, variants=(variant,)).ctas > 132
    assert plan_sparse(H100, c4(16), 80, variants=(bulky,)).ctas_per_sm == 1


def test_a_c128_list_keeps_splits_in_reserve_for_long_requests():
    short, long = (MODELS["deepseek-v4-flash"].layers(4, limit)[2] for limit in (4096, 1 << 20))
    assert plan_sparse(H100, short, 96).nsplit == 1
    plan = plan_sparse(H100, long, 96)
    assert plan.nsplit > 1 and plan.working_ctas == 96


def test_a_plan_is_frozen_and_explains_itself():
    plan = plan_sparse(H100, c4(16), 80)
    assert "240 CTAs, which fill 91% of 1 wave(s) of 132 SMs x 2" in plan.explain()
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.nsplit = 1


def test_no_sms_and_no_requests_are_refused():
    with pytest.raises(ValueError, match="sms"):
        replace(H100, sms=0)
    with pytest.raises(ValueError, match="batch"):
        plan_sparse(H100, c4(16), 0)


def test_the_planner_and_the_kernels_agree_on_a_tile():
    assert TILE.value == TILE_KEYS


def test_planning_and_loading_the_plugin_import_no_torch():
    code = (
        "import sys, sglang_wavefill.engines.sglang.plugin\n"
        "from sglang_wavefill import waves\n"
        "from sglang_wavefill.cli.main import main\n"
        "status = main(['plan', '--gpu', 'h100'])\n"
        "sys.exit(status or 'torch' in sys.modules or 'triton' in sys.modules)"
    )
    assert run_python("-c", code).returncode == 0
