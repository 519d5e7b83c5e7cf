"""Seeded properties of dense plans."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_wavefill.ops.dense.plan import (
    MAX_PARTITIONS,
    choose_dense_route,
    cost_of_overrides,
    plan_dense,
    scratch_bound,
)
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.planner.plan import SCRATCH_BYTES

H100, LLAMA = GPUS["h100"], DenseSpec(32, 8, 128, 128)
seeded = settings(derandomize=True, max_examples=300, deadline=None)
dims = st.integers(1, 16).map(lambda n: 16 * n)
shared = {"fp8": st.booleans(), "window": st.sampled_from([0, 1, 128, 4_096])}


def gqa(group, kv_heads, dim, v_dim, **rest):
    return DenseSpec(group * kv_heads, kv_heads, dim, v_dim, **rest)


specs = (
    st.builds(gqa, st.integers(1, 32), st.integers(1, 8), dims, dims, **shared)
    | st.builds(gqa, st.integers(1, 32), st.integers(1, 8), st.just(512), st.just(512), **shared)
    | st.builds(DenseSpec, st.integers(1, 256), *map(st.just, (1, 576, 512, True)), **shared)
)
gpus = st.builds(replace, st.sampled_from([*GPUS.values()]), sms=st.integers(1, 1_000))
batches = st.integers(1, 4_096)
overrides = st.builds(
    Overrides,
    nsplit=st.none() | st.integers(1, 256),
    target_ctas=st.none() | st.integers(1, 65_536),
    block_h=st.sampled_from([None, 8, 16, 32]),
    share_prefixes=st.booleans(),
)


@seeded
@given(gpus, specs, batches, overrides)
def test_any_plan_fits_the_card_and_the_scratch(gpu, spec, batch, overrides):
    plan = plan_dense(gpu, spec, batch, overrides)
    assert 1 <= plan.partitions <= MAX_PARTITIONS and plan.config.stages >= 2
    assert 1 <= plan.ctas_per_sm <= plan.config.resource_usage(spec).ctas_per_sm(gpu.architecture)
    assert plan.scratch_bytes <= scratch_bound(spec, overrides)
    pinned = overrides.nsplit or overrides.target_ctas
    assert scratch_bound(spec, overrides) <= (2 if pinned else 1) * 32_640 * 1_032
    assert plan.config == plan_dense(gpu, spec, 1, overrides).config, "a batch would need a compile"


@seeded
@given(gpus, specs, st.integers(2, 1_024), overrides)
def test_a_plan_that_shares_fits_the_card_and_leaves_scratch_for_a_level(
    gpu, spec, batch, overrides
):
    plan = plan_dense(gpu, spec, batch, replace(overrides, share_prefixes=True))
    if not (sharing := plan.sharing):
        too_many_parts = 2 * plan.partitions * spec.partial_bytes > SCRATCH_BYTES
        assert spec.window or spec.queries > 16 or batch > 100 or too_many_parts
        return
    config = sharing.config
    assert config.resource_usage(spec).ctas_per_sm(gpu.architecture) >= config.ctas_per_sm
    assert sharing.members > 1 and sharing.members * spec.queries <= config.block_h
    assert sharing.partitions * min(sharing.members, batch) + 2 * batch <= sharing.scratch_rows
    assert 2 * plan.partitions <= sharing.scratch_rows
    assert config == plan.config or plan.config.block_h < config.block_h


@seeded
@given(st.sampled_from([*GPUS.values()]), specs, batches)
def test_an_unpinned_grid_is_one_wave(gpu, spec, batch):
    plan = plan_dense(gpu, spec, batch)
    assert plan.waves.count == 1 and not plan.override_capped and plan.target_ctas == plan.ctas


@pytest.mark.parametrize("gpu", ["h100", "rtx-pro-6000", "rtx-5090", "h20"])
@pytest.mark.parametrize("spec", [LLAMA, DenseSpec(8, 1, 128, 128), DenseSpec(8, 1, 64, 64)])
def test_the_wave_is_full_at_every_batch(gpu, spec):
    assert (
        min(plan_dense(GPUS[gpu], spec, batch).waves.utilization for batch in range(1, 513)) >= 0.9
    )


def test_partitions_and_requests_divide_where_that_fills_a_wave():
    parts = {
        batch: plan_dense(H100, LLAMA, batch).partitions for batch in (1, 8, 24, 64, 80, 96, 5_000)
    }
    assert parts == {1: 33, 8: 32, 24: 48, 64: 64, 80: 33, 96: 32, 5_000: 33}


def test_a_window_gets_no_partitions_that_it_cannot_fill():
    assert plan_dense(H100, replace(LLAMA, window=128), 2).partitions == 8


def test_overrides_set_the_partitions_and_have_a_cost():
    assert plan_dense(H100, LLAMA, 10, Overrides(target_ctas=100)).partitions == 13
    assert plan_dense(H100, LLAMA, 10, Overrides(nsplit=3, target_ctas=100)).partitions == 30
    assert plan_dense(H100, LLAMA, 10, Overrides(nsplit=100)).override_capped
    assert plan_dense(H100, LLAMA, 10, Overrides(block_h=32)).override_capped
    assert cost_of_overrides(H100, LLAMA, 1, Overrides(nsplit=1)) > 5


def test_no_batch_is_refused():
    with pytest.raises(ValueError, match="batch"):
        plan_dense(H100, LLAMA, 0)


@pytest.mark.parametrize(
    ("gpu", "spec", "ours"),
    [
        ("h100", DenseSpec(64, 1, 576, 512, mla=True), True),
        ("h100", DenseSpec(8, 1, 128, 128, tokens=4), True),
        ("h100", DenseSpec(8, 1, 128, 128, tokens=9), False),
        ("h100", DenseSpec(8, 1, 128, 128, fp8=True, tokens=4), True),
        ("h100", DenseSpec(8, 1, 128, 128, fp8=True, tokens=5), False),
        ("h100", DenseSpec(32, 4, 512, 512), True),
        ("rtx-pro-6000", DenseSpec(8, 1, 256, 256, fp8=True, tokens=5), True),
        ("rtx-pro-6000", DenseSpec(8, 1, 128, 128, tokens=9), False),
    ],
)
def test_a_shape_is_ours_by_default_only_where_it_was_raced_and_checked(gpu, spec, ours):
    assert choose_dense_route(GPUS[gpu], spec).ours == ours


def test_a_wide_layer_keeps_the_default_unless_that_is_triton_or_we_are_forced():
    wide = DenseSpec(128, 1, 576, 512, mla=True)
    assert choose_dense_route(H100, LLAMA).ours and not choose_dense_route(H100, wide).ours
    assert choose_dense_route(H100, wide, force_ours=True).ours
    assert choose_dense_route(H100, wide, stock_is_triton=True).ours
