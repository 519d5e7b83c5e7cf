"""How `wavefill tune` and `bench` come by the kernel on which vLLM decodes V4.1."""

import pytest

from sglang_wavefill.bench.sparse import baselines_vllm, command
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.models.sparse import DSA_MODELS, V4_MODELS

from .test_race_sparse import tuned_races

V41 = "deepseek-v4.1-flash"


@pytest.mark.parametrize(
    ("engine", "gpu", "stock", "window_page"),
    [
        ("vllm", "h100", "vllm_v41", 32),
        ("vllm", "rtx-pro-6000", "vllm_flashinfer", 32),
        ("sglang", "h100", "flashmla", 256),
    ],
)
def test_tune_races_what_the_server_would(engine, gpu, stock, window_page):
    races = tuned_races(command, V41, engine, gpu)
    assert {(race.stock, race.window_page) for race in races} == {(stock, window_page)}


def test_bench_offers_it_only_on_v4s_rows():
    assert "vllm_v41" in command.stock_kernels(V4_MODELS[V41])
    assert "vllm_v41" not in command.stock_kernels(DSA_MODELS["glm-5"])
    assert baseline_for("vllm_v41", V4_MODELS[V41].specs(8)[-1]) is baselines_vllm.v41
