"""What `wavefill check` foresees of DSA, the indexer, and a sparse model's speculation."""

import json

import pytest

from sglang_wavefill.engines.common import indexer_routes, predict_sparse
from sglang_wavefill.engines.sglang import support
from sglang_wavefill.models.sparse import V4_MODELS
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.tables.format import empty_table, write_table
from tests.helpers import tuned_entry

from .test_check import V4, check  # noqa: F401

DSA = {
    "model_type": "deepseek_v32", "num_attention_heads": 128, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "index_topk": 2048,
}  # fmt: skip
MTP = "--speculative-algorithm EAGLE"
ON_SM120 = "--kv-cache-dtype fp8_e4m3 --dsa-decode-backend flashmla_kv"


@pytest.fixture
def predicted(check, tmp_path):  # noqa: F811
    def run(model, words="", gpu="h100", **options):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        return check(f"--gpu {gpu} --model {model} -- {words}", **options)

    return run


def routes(found, kind):
    return [(each["route"], *each["batches"]) for each in found["layers"] if each["layer"] == kind]


def indexer_wins(patch, rule):
    patch.setattr(
        indexer_routes, "choose_indexer_route", lambda _, *a: Route(rule(*a[:2]), "a rule")
    )


@pytest.mark.parametrize(
    ("gpu", "model", "words", "heads", "rows"),
    [
        ("h100", "deepseek-v3.2", "", 16, "bf16 rows, in place of fa3"),
        ("h100", DSA, "--kv-cache-dtype fp8_e4m3", 16, "FP8 rows, in place of flashmla_kv"),
        ("h100", "glm-5", "--nsa-decode-backend tilelang", 8, "bf16 rows, in place of tilelang"),
        ("h100", "glm-5", "--enable-prefill-cp", 64, "bf16 rows, in place of fa3"),
        ("rtx-pro-6000", "glm-5", "", 8, "FP8 rows, in place of flashinfer_sparse_mla"),
    ],
)
def test_a_dsa_model_gets_sglangs_own_cache(predicted, monkeypatch, gpu, model, words, heads, rows):
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    found = predicted(model, f"--tp 8 {words}", gpu)
    assert found["ok"] and found["facts"]["attention"].startswith(f"{heads} heads")
    assert found["facts"]["attention"].endswith(rows)
    assert routes(found, "dsa") == routes(found, "indexer") == [("ours", 1, 512)]


@pytest.mark.parametrize(
    ("gpu", "changes", "words", "said"),
    [
        ("rtx-5090", {}, "", "unscaled FP8 rows"),
        ("rtx-5090", {}, ON_SM120, "trtllm for prefill"),
        ("rtx-5090", {}, "--kv-cache-dtype bf16", "--dsa-decode-backend trtllm"),
        ("h100", {}, "--kv-cache-dtype fp8_e5m2", "fp8_e5m2"),
        ("h100", {}, "--dtype float16", "not bfloat16"),
        ("h100", {}, "--enable-hisparse", "HiSparse"),
        ("h100", {}, "--dcp-size 2", "decode context parallelism"),
        ("h100", {}, "--dsa-topk-backend flashinfer", "unfused top-k"),
        ("h100", {}, "--attention-backend trtllm_mla", "do not extend the trtllm_mla"),
        ("rtx-5090", {}, "--attention-backend flashinfer", "use --kv-cache-dtype bf16"),
        ("h100", {}, f"--attention-backend dsa --prefill-att fa3 {MTP}", "prefill backend, fa3"),
        ("h100", {"index_kpool": 4}, "", "pooled indexer"),
        ("h100", {"learnable_sink": True}, "", "sinks"),
        ("h100", {"kv_lora_rank": 256}, "", "dimensions are (256, 64)"),
    ],
)
def test_a_dsa_server_that_would_keep_stock_fails(
    predicted, monkeypatch, gpu, changes, words, said
):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    (problem,) = predicted(DSA | changes, f"--tp 8 {words}", gpu)["problems"]
    assert said in problem and "would keep stock" in problem


@pytest.mark.parametrize(
    ("gpu", "words", "shape"),
    [
        ("rtx-pro-6000", "--attention-backend flashinfer --kv-cache-dtype bf16", "MLA 16"),
        ("h100", f"--attention-backend flashinfer {MTP}", "MLA 16 verify 4"),
        ("h100", "--prefill-attention-backend fa3", "MLA 16"),
    ],
)
def test_a_dsa_model_on_a_dense_backend_is_dense_mla(predicted, gpu, words, shape):
    asks_for_fp8 = {"quantization_config": {"kv_cache_quant_algo": "FP8"}}  # SGLang ignores it.
    found = predicted(DSA | asks_for_fp8, f"--tp 8 {words}", gpu)
    assert found["ok"] and found["facts"]["attention"] == f"{shape} on each rank"
    assert [(each["layer"], each["route"]) for each in found["layers"]] == [("full", "ours")]
    assert support.SKIPPED_INDEXER in found["warnings"]


@pytest.mark.parametrize(
    ("model", "words", "variable", "said"),
    [
        (V4, "--enable-deepseek-v4-fp4-indexer", "UNRELATED", "FP4"),
        (V4, "", "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "PyTorch"),
        (DSA | {"index_n_heads": 128}, "", "UNRELATED", "128 heads"),
    ],
)
def test_other_indexers_stay_stock_even_under_strict(
    predicted, monkeypatch, model, words, variable, said
):
    for name in (variable, "SGLANG_WAVEFILL_STRICT"):
        monkeypatch.setenv(name, "1")
    found = predicted(model, f"--tp 8 {words}")
    last = found["layers"][-1]
    assert found["ok"] and (last["layer"], last["route"]) == ("indexer", "stock")
    assert said in last["reason"]


@pytest.mark.parametrize(("release", "route"), [("0.5.17", "ours"), ("1.0.1", "stock")])
def test_only_later_releases_let_sm120_turn_tilelang_off(predicted, monkeypatch, release, route):
    monkeypatch.setenv("SGLANG_OPT_USE_TILELANG_INDEXER", "false")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    found = predicted(V4, "--tp 4", "rtx-pro-6000", sglang=release)
    assert routes(found, "indexer") == [(route, 1, 256)]


def test_another_card_passes_only_if_it_will_race(predicted, monkeypatch):
    found = predicted(V4, "--tp 2", "rtx-pro-6000")
    assert found["ok"] and all(each["awaits_race"] for each in found["layers"])
    assert routes(found, "c4") == routes(found, "indexer") == [("ours", 1, 256)]

    monkeypatch.setenv("SGLANG_WAVEFILL_RACE", "0")
    found = predicted(V4, "--tp 2", "rtx-pro-6000")
    (problem,) = found["problems"]
    assert problem.startswith("every layer is routed to stock") and "not been raced" in problem
    assert routes(found, "c4") == routes(found, "indexer") == [("stock", 1, 256)]


def test_a_kernel_that_we_cannot_race_is_named(predicted, monkeypatch):
    monkeypatch.setenv("SGLANG_SM120_FLASHMLA_BACKEND", "torch")
    found = predicted(V4, "--tp 4", "rtx-pro-6000")
    assert routes(found, "c4") == [("stock", 1, 256)] and not found["ok"]
    assert any("against sglang_torch cannot be raced" in each for each in found["warnings"])


def test_a_table_decides_only_against_the_kernel_that_it_timed(predicted, monkeypatch, tmp_path):
    table = empty_table(GPUS["rtx-pro-6000"], "3.6.0")
    table.entries = [
        tuned_entry(spec, batch, use_stock=True, stock="flashinfer")
        for spec in V4_MODELS["deepseek-v4-flash"].specs(tp=4)
        for batch in (1, 512)
    ]
    write_table(table, tmp_path / "mine.json")
    monkeypatch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(tmp_path))
    found = predicted("deepseek-v4-flash", "--tp 4", "rtx-pro-6000")
    assert found["ok"] and routes(found, "c4") == [("stock", 1, 256)]
    assert any(each.startswith("every layer is routed to stock") for each in found["warnings"])
    in_vllm = predicted("deepseek-v4-flash", "vllm serve x -tp 4", "rtx-pro-6000")
    assert all(each["awaits_race"] for each in in_vllm["layers"]) and routes(in_vllm, "c4")


def test_v41s_layers_take_c4s_tuned_routes(predicted, wavefill, tmp_path):
    text = {"model_type": "deepseek_v41_text", "num_attention_heads": 64, "index_topk": 512}
    v41 = {"model_type": "deepseek_v41", "text_config": text | {"compress_ratios": [0, 2, 1, 0]}}
    found, v4 = predicted(v41, "--tp 1"), predicted("deepseek-v4-flash", "--tp 1")
    assert found["ok"] and routes(found, "c1") == routes(found, "c2") == routes(v4, "c4")
    assert (
        routes(found, "indexer") == [("stock", 1, 256)] and "FP4" in found["layers"][-1]["reason"]
    )
    assert "none for" not in found["facts"]["tables"]
    assert any("block stay stock" in each for each in found["warnings"])

    def plans(model):
        done = wavefill("plan --json --gpu h100 --tp 4 --batch 64 --triton 3.6.0 --model", model)
        return {each["layer"]: (each["table"], each["ctas"]) for each in json.loads(done.out)}

    ours, theirs = plans(tmp_path), plans("deepseek-v4-flash")
    assert ours == {"swa": theirs["swa"], "c1": theirs["c4"], "c2": theirs["c4"]} and ours["c1"][0]


def test_a_v4_model_without_c4_layers_has_no_indexer(predicted):
    found = predicted(V4 | {"compress_ratios": [0, 128]}, "--tp 8")
    assert {each["layer"] for each in found["layers"]} == {"swa", "c128"}


@pytest.mark.parametrize(
    ("model", "kind", "words", "tokens", "most"),
    [
        ("deepseek-v4-flash", "c4", MTP, 4, 256),
        (V4, "c4", "--speculative-algorithm DSPARK --speculative-num-draft-tokens 6", 6, 256),
        ("glm-5", "dsa", f"{MTP} --speculative-num-steps 1 --speculative-eagle-topk 1", 2, 48),
    ],
)
def test_verifying_routes_attention_by_rows_and_the_indexer_by_requests(
    predicted, monkeypatch, model, kind, words, tokens, most
):
    monkeypatch.setattr(predict_sparse, "choose_route", lambda *a: Route(a[2] <= 24, "a rule"))
    indexer_wins(monkeypatch, lambda indexer, batch: indexer.tokens == tokens and batch <= 24)
    found = predicted(model, f"--tp 8 {words}")
    assert found["ok"] and found["facts"]["attention"].endswith(f"verify {tokens}")
    assert routes(found, kind)[0] == ("ours", 1, 24 // tokens)
    assert routes(found, "indexer") == [("ours", 1, 24), ("stock", 26, most)]


def test_ragged_verifying_routes_the_indexer_by_rows(predicted, monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    indexer_wins(monkeypatch, lambda indexer, batch: indexer.tokens == 1 and batch <= 24)
    assert routes(predicted(V4, f"--tp 8 {MTP}"), "indexer")[0] == ("ours", 1, 6)


def test_a_draft_count_that_is_not_known_is_asked_for(predicted):
    warnings = predicted(V4, "--tp 8 --speculative-algorithm DSPARK")["warnings"]
    assert any("give --speculative-num-draft-tokens" in each for each in warnings)


@pytest.mark.parametrize(("gpu", "fits"), [("h100", True), ("rtx-pro-6000", False)])
def test_an_indexer_pin_is_named_and_must_fit(predicted, monkeypatch, gpu, fits):
    monkeypatch.setenv("SGLANG_WAVEFILL_INDEXER_BLOCK", "256")
    words = f"--tp 4 {MTP} --speculative-num-draft-tokens 4"
    found = predicted("deepseek-v4-flash", words, gpu)
    assert "pinned INDEXER_BLOCK=256 overrides the indexer's plan" in found["warnings"]
    assert any("INDEXER_BLOCK=256" in problem for problem in found["problems"]) != fits


@pytest.mark.parametrize("setting", ["on", "auto"])
def test_forcing_the_fused_block_is_warned_of(predicted, monkeypatch, setting):
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", setting)
    found = predicted("deepseek-v4-flash", "--tp 4")
    assert found["ok"] and ("FUSED_BLOCK" in str(found["warnings"])) == (setting == "on")
