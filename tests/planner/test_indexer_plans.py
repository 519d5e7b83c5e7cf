"""Properties of the indexer's plans, on seeded random GPUs, shapes and batches."""

import random
from dataclasses import replace

import pytest

from sglang_wavefill.errors import BadInput
from sglang_wavefill.ops.indexer.config import candidate_configs, resource_usage
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides


def random_case(seed):
    draw = random.Random(seed)
    gpu = replace(draw.choice([*GPUS.values()]), sms=draw.randint(8, 200))
    return gpu, IndexerSpec(draw.randint(1, 64), draw.randint(1, 16)), draw.randint(1, 1_000)


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_is_one_wave_that_another_partition_would_overflow(seed):
    gpu, spec, batch = random_case(seed)
    plan = plan_indexer(gpu, spec, batch)
    needs = resource_usage(spec, plan.config.key_block, plan.config.warps)
    slots, groups = gpu.sms * needs.ctas_per_sm(gpu.architecture), plan.ctas // plan.partitions
    assert slots - groups < plan.ctas <= slots
    assert (groups - 1) * spec.tokens_at_once < spec.tokens <= groups * spec.tokens_at_once


@pytest.mark.parametrize("seed", range(20))
def test_each_candidate_can_be_pinned(seed):
    gpu, spec, batch = random_case(seed)
    for config in candidate_configs(spec, gpu.architecture):
        overrides = Overrides(key_block=config.key_block, indexer_warps=config.warps)
        assert plan_indexer(gpu, spec, batch, overrides).config == config


def test_a_pin_that_outgrows_shared_memory_is_refused():
    with pytest.raises(BadInput, match=r"INDEXER_BLOCK=256 .* on sm120"):
        plan_indexer(GPUS["rtx-pro-6000"], IndexerSpec(64, tokens=4), 1, Overrides(key_block=256))
