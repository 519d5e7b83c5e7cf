"""The dense races with the real timer, against the installed engine's default kernel."""

from argparse import Namespace
from importlib.util import find_spec

import pytest

from sglang_wavefill.bench.dense.command import races
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.bench.timing import current_device
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.ops.common.device import describe_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.timing]


@pytest.mark.parametrize(
    ("model", "cache", "tokens"),
    [("llama-3-8b", None, 1), ("llama-3-8b", "fp8", 4), ("gpt-oss-120b", None, 1),
     ("deepseek-v2-lite", None, 1)],
)  # fmt: skip
def test_every_race_gives_an_entry_at_every_batch(model, cache, tokens):
    args = Namespace(
        model=model, tp=[1], batch=[1, 16, 512], layer=None, stock=None, draft_tokens=tokens,
        kv_cache_dtype=cache, context_limit=None,
    )  # fmt: skip
    gpu, engine = describe_gpu(current_device()), "sglang" if find_spec("sglang") else "vllm"
    wanted = races(args, load_model(model), engine, gpu)
    outcomes = [outcome for _, outcome in run_races(wanted, RaceBench(gpu, thorough=True))]
    assert [each for each in outcomes if isinstance(each, str)] == []
    assert len(outcomes) == sum(len(race.batches) for race in wanted) >= 4
