"""What `wavefill check` foresees of DSA and of the indexer in a vLLM server."""

import pytest

from sglang_wavefill.tables import lookup

from . import test_check, test_check_vllm
from .test_check_sparse import routes

check, predicted = test_check.check, test_check_vllm.predicted
V32 = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "hidden_size": 7_168,
    "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": 2_048,
}  # fmt: skip
FP8_CACHE = {"quant_method": "modelopt", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
WITHIN = "-ac.backend_per_kind.mla_attention="


def indexer_reason(found):
    return next(layer["reason"] for layer in found["layers"] if layer["layer"] == "indexer")


@pytest.mark.parametrize(
    ("gpu", "words", "said"),
    [
        ("h200", "", "bf16 rows, within FLASH_ATTN_MLA_SPARSE"),
        ("h200", "--kv-cache-dtype fp8", "FP8 rows, within FLASHMLA_SPARSE"),
        ("h200", "--kv-cache-dtype fp8_ds_mla", "FP8 rows, within FLASHMLA_SPARSE"),
        ("h200", f"{WITHIN}flashmla_sparse", "bf16 rows, within FLASHMLA_SPARSE"),
        ("rtx-pro-6000", "", "FP8 rows, within FLASHINFER_MLA_SPARSE_SM120"),
    ],
)
def test_the_rows_and_the_backend_are_vllms_choice(predicted, gpu, words, said):
    found = predicted(V32, f"-tp 8 {words}", gpu=gpu)
    assert found["ok"] and found["facts"]["attention"].endswith(said)
    assert routes(found, "dsa") == routes(found, "indexer") == [("ours", 1, 512)]


def test_each_token_of_a_verify_counts_towards_the_route(predicted):
    found = predicted("deepseek-v3.2", "-tp 4 --spec-method mtp --spec-tokens 2")
    assert routes(found, "dsa") == [("ours", 1, 35), ("stock", 38, 170)]
    assert routes(found, "indexer") == [("ours", 1, 170)]


@pytest.mark.parametrize(
    ("model", "words", "said"),
    [
        (V32, "--dtype half", "not bfloat16"),
        (V32, "--kv-cache-dtype nvfp4_ds_mla", "the KV cache is nvfp4_ds_mla"),
        (V32, "--kv-cache-dtype fp8_e4m3", "use --kv-cache-dtype fp8"),
        (V32 | {"quantization_config": FP8_CACHE}, "", "use --kv-cache-dtype fp8"),
        (V32, f"{WITHIN}FLASHINFER_MLA_SPARSE_SM90", "SM90, which we do not extend"),
        (V32, "-ac.hisparse_config.auto_total_host_mem_gib 64", "HiSparse"),
        (V32, "-dcp 2", "context parallelism"),
        (V32 | {"architectures": ["HYV4ForCausalLM"]}, "", "sparse attention of HYV4ForCausalLM"),
        (V32 | {"kv_lora_rank": 256}, "", "dimensions are (256, 64)"),
    ],
)
def test_a_dsa_server_that_would_keep_stock_fails(predicted, model, words, said):
    (problem,) = predicted(model, f"-tp 8 {words}")["problems"]
    assert said in problem and "would keep stock" in problem


def test_only_the_batches_that_the_server_races_await_it(predicted):
    found = predicted("glm-5", "-tp 8 -cc.cudagraph_capture_sizes [8,768]", gpu="rtx-pro-6000")
    assert routes(found, "dsa") == routes(found, "indexer") == [("ours", 8, 8), ("stock", 768, 768)]
    assert found["ok"] and [each["awaits_race"] for each in found["layers"]] == [True, False] * 2


@pytest.mark.parametrize("model", ["deepseek-v3.2", "deepseek-v4-flash"])
@pytest.mark.parametrize(
    ("words", "vllm", "said"),
    [
        ("--spec-tokens 1", "0.26.0", "DeepGEMM scores a request's 2 tokens together"),
        ("--spec-tokens 3", "0.26.0", "faster than DeepGEMM"),
        ("--spec-tokens 3", "0.35.0", "DeepGEMM scores a request's 4 tokens together"),
        ("--spec-tokens 3 -sc.enable_adaptive_verification true", "0.35.0", "faster than DeepGEMM"),
        ("-ac.use_fp4_indexer_cache true", "0.26.0", "its keys are FP4"),
        ("--attention_config.use_fp4_indexer_cache False", "0.26.0", "faster than DeepGEMM"),
        ("-ac.indexer_logits_dtype bfloat16", "0.35.0", "its logits are bfloat16"),
    ],
)
def test_the_indexers_route_never_fails_the_check(predicted, monkeypatch, model, words, vllm, said):
    monkeypatch.setenv("SGLANG_WAVEFILL_RACE", "0")
    found = predicted(model, f"-tp 8 {words}", vllm=vllm)
    assert found["ok"] and said in indexer_reason(found)


def test_the_route_setting_insists_on_our_indexer(predicted, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    found = predicted("deepseek-v3.2", "-tp 8 --spec-tokens 1")
    assert routes(found, "indexer") == [("ours", 1, 256)]


@pytest.mark.parametrize("gpu", ["h200", "rtx-pro-6000"])
def test_v41s_attention_awaits_its_own_race_beside_a_stock_indexer(predicted, gpu):
    found = predicted("deepseek-v4.1-flash", "-tp 8", gpu=gpu)
    assert found["ok"] and routes(found, "c1") == routes(found, "c2") == [("ours", 1, 512)]
    assert all(each["awaits_race"] != (each["layer"] == "indexer") for each in found["layers"])
    assert routes(found, "indexer") == [("stock", 1, 512)] and "two stages" in indexer_reason(found)
    assert any("indexer and block stay stock" in warning for warning in found["warnings"])


def test_a_table_that_decides_for_v4_does_not_for_v41(predicted, monkeypatch):
    monkeypatch.setattr(lookup, "installed_triton", lambda: "3.6.0")  # The shipped tables' Triton.
    v4, v41 = (predicted(f"deepseek-{each}-flash", "-tp 8", gpu="h200") for each in ("v4", "v4.1"))
    assert not v4["layers"][0]["awaits_race"] and "than flashmla" in v4["layers"][0]["reason"]
    assert v41["layers"][0]["awaits_race"] and "shipped" in v41["facts"]["tables"]


def test_v41_needs_v4s_rows(predicted):
    found = predicted("deepseek-v4.1-flash", "-tp 8 --kv-cache-dtype nvfp4_ds_mla")
    assert not found["ok"] and "the KV cache is nvfp4_ds_mla" in found["problems"][0]


def test_v41_needs_a_vllm_that_has_it(predicted):
    found = predicted("deepseek-v4.1-flash", "-tp 8", vllm="0.26.0")
    assert not found["ok"] and "cannot load DeepSeek-V4.1" in found["problems"][0]
