"""What `wavefill check` foresees. test_check_files.py has how it reads files."""

import json
from importlib import metadata

import pytest

from tests.ab.servers import free_port, stand_in
from tests.helpers import ROOT, run_python

LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
WINDOWS = {"sliding_window": 128, "layer_types": ["full_attention", "sliding_attention"] * 16}
V4 = json.loads((ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text())
CHAIN = "--speculative-algorithm STANDALONE --speculative-eagle-topk 1"
FP8_SCHEME = {"type": "float", "num_bits": 8, "dynamic": False}
VERSION = metadata.version


@pytest.fixture
def check(wavefill, monkeypatch):
    def run(words, sglang="0.5.17", vllm="0.35.0"):
        versions = {"triton": "3.6.0", "sglang": sglang, "vllm": vllm}
        monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or VERSION(name))
        done = wavefill(f"check --json {words}")
        found = json.loads(done.out)
        assert done.status == ["passes", "fails", "cannot tell"].index(found["verdict"])
        assert found["ok"] == (not done.status) == (not found["problems"])
        assert all(problem in done.err for problem in found["problems"])
        return found

    return run


def test_each_route_and_the_scratch_are_the_plans(check, wavefill):
    found = check("--gpu h100 --model deepseek-v4-flash -- --max-running-requests 100")
    assert found["ok"] and {layer["route"] for layer in found["layers"]} == {"ours", "stock"}
    batches = ",".join(map(str, (1, 2, 4, 8, 12, *range(16, 100, 8), 100)))
    for plan in json.loads(wavefill(f"plan --json --gpu h100 --batch {batches}").out):
        (route,) = (
            each["route"]
            for each in found["layers"]
            if each["layer"] == plan["layer"]
            and each["batches"][0] <= plan["batch"] <= each["batches"][1]
        )
        assert route == plan["route"] and plan["scratch_bytes"] <= found["scratch_bytes"]


@pytest.mark.parametrize(
    ("words", "heads"),
    [
        ("--tp 8", 8),
        ("--tensor-parallel-size=8 --dp 2", 8),
        ("--tp 8 --dp 2 --enable-dp-attention", 16),
        ("--tp 8 --attn-dp-size 8", 64),
        ("--tp 8 --attn-cp-size 4", 32),
        ("--tp 8 --attn-cp-size 4 --enable-cp-decode-attn-tp", 8),
    ],
)
def test_a_ranks_heads_follow_the_parallelism(check, words, heads):
    found = check(f"--gpu h100 -- sglang serve deepseek-ai/DeepSeek-V4-Flash {words}")
    assert found["facts"]["attention"].startswith(f"{heads} heads")
    assert any("lacks `--attention-backend wavefill`" in each for each in found["warnings"])


@pytest.mark.parametrize(
    ("model", "words", "said"),
    [
        ("deepseek-v4-flash", "--tp 4 --enable-deterministic-inference", "deterministic"),
        ("deepseek-v4-flash", "--tp 4 --dtype float16", "not bfloat16"),
        ("deepseek-v4-flash", "--tp 4 --use-ray", "Ray"),
        ("llama-3-8b", "--decode-attention-backend fa3", "takes precedence"),
        ("llama-3-8b", "--kv-cache-dtype nvfp4", "a KV cache in nvfp4"),
        ("llama-3-8b", "--enable-two-batch-overlap", "two-batch overlap"),
        ("llama-3-8b", "--attention-backend trtllm_mha", "trtllm_mha"),
        ("llama-3-8b", "--speculative-algorithm EAGLE3", "top-k 4 drafts a tree"),
        ("llama-3-8b", "--speculative-algorithm ngram", "with NGRAM"),
        ("llama-3-8b", f"{CHAIN} --speculative-num-steps 16", "17 speculative draft tokens"),
        ("llama-3-8b", f"{CHAIN} --prefill-attention-backend triton", "prefill backend, triton"),
    ],
)
def test_a_server_that_would_keep_stock_fails(check, monkeypatch, model, words, said):
    command = f"--gpu rtx-pro-6000 --model {model} -- {words}"
    (problem,) = check(command)["problems"]
    assert said in problem and "would keep stock" in problem
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    assert "would stop" in check(command)["problems"][0]


@pytest.mark.parametrize(
    ("changes", "kind", "said"),
    [
        ({"model_type": "llama4_text", "attention_chunk_size": 8_192}, "chunked", "chunked local"),
        (WINDOWS | {"swa_head_dim": 72}, "window", "key dim 72"),
        (
            WINDOWS | {"num_attention_heads": 128, "swa_num_key_value_heads": 1},
            "window",
            "128 query",
        ),
    ],
)
def test_a_layer_kind_stays_stock_beside_ours_even_under_strict(
    check, wavefill, monkeypatch, tmp_path, changes, kind, said
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setenv("SGLANG_WAVEFILL_RACE", "off")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    found = check(f"--gpu h100 --model {tmp_path} -- --context-length 1024")
    ours, stock = found["layers"]
    assert found["ok"] and (ours["layer"], ours["route"]) == ("full", "ours")
    assert (stock["layer"], stock["route"], stock["batches"]) == (kind, "stock", [1, 256])
    assert said in stock["reason"] and any(said in each for each in found["warnings"])
    assert found["index_list_bytes"] == 4 * 256 * 1_024
    assert said in wavefill("plan --gpu h100 --model", tmp_path).out


@pytest.mark.parametrize(
    ("gpu", "architecture", "cache", "on_triton"),
    [
        ("h100", "Gemma4ForConditionalGeneration", "auto", True),
        ("h100", "LlamaForCausalLM", "fp8_e5m2", True),
        ("h100", "Llama4ForConditionalGeneration", "auto", False),
        ("rtx-5090", "Llama4ForConditionalGeneration", "auto", True),
        ("rtx-5090", "GptOssForCausalLM", "auto", True),
        ("rtx-5090", "LlamaForCausalLM", "fp8_e5m2", False),
    ],
)
def test_a_long_verify_is_ours_only_where_sglang_would_choose_triton(
    check, tmp_path, gpu, architecture, cache, on_triton
):
    config = LLAMA | {"architectures": [architecture], "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = f"{CHAIN} --speculative-num-steps 4 --kv-cache-dtype {cache}"
    found = check(f"--gpu {gpu} --model {tmp_path} -- {words}")
    reasons = [each["reason"] for each in found["layers"]] + found["problems"]
    assert found["ok"] and (found["layers"][0]["route"] == "ours") == on_triton
    assert ("than the Triton backend" if on_triton else "more than once") in reasons[0]


def test_minimax_m3s_block_sparse_attention_is_not_taken_for_dense(check, tmp_path):
    config = LLAMA | {"architectures": ["MiniMaxM3SparseForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (problem,) = check(f"--gpu h100 --model {tmp_path} -- --tp 8")["problems"]
    assert "needs more of its backend" in problem


def test_our_name_as_the_prefill_backend_stops_the_server(check):
    (problem,) = check("--gpu h100 -- --prefill-attention-backend wavefill")["problems"]
    assert "would stop: wavefill does not serve prefill" in problem


def test_a_prefill_server_and_mla_on_sm120_pass(check):
    prefill = "--gpu h100 --model deepseek-v3 -- --disaggregation-mode prefill"
    assert check(prefill)["ok"] and not check(prefill)["layers"]
    assert check(f"{prefill} --enable-pd-role-switch")["layers"]
    assert "Triton" in check("--gpu rtx-5090 --model deepseek-v3")["layers"][0]["reason"]


def test_v4_on_sm120_gets_the_overlap_note_and_a_pin_its_cost(check, monkeypatch):
    def warnings(gpu):
        return " ".join(check(f"--gpu {gpu} --model deepseek-v4-flash -- --tp 4")["warnings"])

    note = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP=0"
    assert note in warnings("rtx-pro-6000") and note not in warnings("h100")
    monkeypatch.setenv(*note.split("="))
    monkeypatch.setenv("SGLANG_WAVEFILL_TARGET_CTAS", "256")
    assert note not in warnings("rtx-pro-6000")
    assert "pinned TARGET_CTAS=256 overrides the planner; predicted" in warnings("rtx-pro-6000")


@pytest.mark.parametrize(
    ("config", "beside", "weights", "fp8_cache"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3"}, None, "FP8", False),
        ({"quant_algo": "NVFP4", "kv_cache_scheme": FP8_SCHEME}, None, "NVFP4", True),
        ({"format": "nvfp4-pack-quantized"}, None, "NVFP4-PACK", False),
        (
            None,
            {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}},
            "NVFP4",
            True,
        ),
        (None, {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}, "FP8", False),
    ],
)
def test_quantised_checkpoints(check, tmp_path, config, beside, weights, fp8_cache):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": config}))
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    facts = check(f"--gpu h100 -- --model-path {tmp_path}")["facts"]
    assert f"weights in {weights}" in facts["model"] and ("FP8" in facts["attention"]) == fp8_cache
    facts = check(f"--gpu h100 -- --model-path {tmp_path} --kv-cache-dtype bf16")["facts"]
    assert "FP8" not in facts["attention"]


def test_a_hub_name_is_found_in_the_cache(check, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--V4-NVFP4"
    hybrid = V4["quantization_config"] | {
        "quant_algo": "MIXED_PRECISION",
        "moe_quant_algo": "NVFP4",
    }
    files = {
        "refs/main": "abc",
        "snapshots/abc/config.json": json.dumps(V4 | {"quantization_config": hybrid}),
    }
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    found = check("--gpu h100 -- --model org/V4-NVFP4 --tp 4")
    assert found["ok"] and found["facts"]["model"].endswith("with NVFP4 experts")


def test_the_index_lists_follow_the_graphs_and_the_context(check):
    found = check("--gpu h100 --model llama-3-8b -- --context-length 4096 --cuda-graph-max-bs 64")
    assert found["index_list_bytes"] == 1 << 20


@pytest.mark.parametrize(
    ("words", "drafts"),
    [
        (CHAIN, 4),
        (f"{CHAIN} --speculative-num-steps 1 --speculative-num-draft-tokens 8", 2),
        (f"{CHAIN} --prefill-attention-backend triton --speculative-attention-mode decode", 4),
        ("--speculative-algorithm EAGLE --speculative-adaptive", 4),
    ],
)
def test_a_dense_model_verifies_a_chain_of_drafts(check, words, drafts):
    found = check(f"--gpu h100 --model llama-3-8b -- --context-length 4096 {words}")
    assert found["ok"] and f"verify {drafts}" in found["facts"]["attention"]
    assert found["layers"][0]["batches"] == [1, 48] and found["index_list_bytes"] == 48 * 4096 * 4
    assert ("adaptive" in words) == any("adaptive" in each for each in found["warnings"])


def test_the_engines_release(check):
    assert "too old" in check("", sglang="0.5.9")["problems"][0]
    assert check("", sglang="0.5.6.post3.dev9000+g1a2b3c4")["ok"]
    untested = check("", sglang="1.2.0.post1")
    assert untested["ok"] and any("only if it has our hooks" in w for w in untested["warnings"])


def test_with_a_preset_it_loads_neither_torch_nor_an_engine():
    code = "import sys; from sglang_wavefill.cli.main import main\n"
    code += "main('check --gpu h100 --model deepseek-v4-flash'.split())\n"
    done = run_python("-c", code + "assert not {'torch', 'sglang', 'vllm'} & sys.modules.keys()")
    assert done.returncode == 0 and "c128" in done.stdout, done.stderr


@pytest.mark.gpu
def test_it_asks_the_gpu_without_taking_its_memory():
    code = "import torch; from sglang_wavefill.cli.main import main\n"
    code += "main('check --model llama-3-8b'.split())\n"
    done = run_python("-c", code + "assert not torch._C._cuda_hasPrimaryContext(0)")
    assert done.returncode == 0 and "SMs)" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("", 0, "wavefill is active on all 2 rank(s)"),
        ("idle", 1, "Give the decode server's own URL"),
        ("unloaded", 1, "it reports no wavefill status"),
        ("silent", 1, "rank 1 is silent"),
        ("fallback", 1, "rank 1 is stock: a decode call cannot be served"),
        ("later", 1, "runs a later wavefill"),
    ],
)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_live_server(wavefill, engine, fault, status, said):
    flags = ["--vllm"] * (engine == "vllm")
    with stand_in(*flags, "--attention-backend", "wavefill", "--fault", fault) as url:
        done, as_json = wavefill(f"check --url {url}"), wavefill(f"check --json --url {url}")
    assert done.status == as_json.status == status and said in done.out + done.err
    if fault != "later":
        record = json.loads(as_json.out)
        assert record["active"] == (not fault) and record["engine"] == engine
        assert (record["sglang"], record["vllm"]) == (
            (None, "0.26.0") if flags else ("0.5.17", None)
        )


@pytest.mark.full
def test_a_model_needs_a_gpu_to_be_checked_for():
    done = run_python(
        "-m", "sglang_wavefill", "check", "--model", "llama-3-8b", CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 2 and "give the server's as --gpu" in done.stderr


def test_no_server(wavefill):
    done = wavefill(f"check --url 127.0.0.1:{free_port()}")
    assert done.status == 1 and "Cannot connect" in done.err


@pytest.mark.parametrize("engine", [[], ["--vllm"]])
@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--attention-backend", "wavefill"], 1)])
def test_a_rollback_is_confirmed_on_the_live_server(wavefill, engine, flags, status):
    with stand_in(*engine, *flags) as url:
        done = wavefill(f"check --expect-stock --json --url {url}")
    assert done.status == status and json.loads(done.out)["ok"] == (not status)


def test_a_server_that_is_down_is_not_a_rollback(wavefill):
    assert wavefill(f"check --expect-stock --url 127.0.0.1:{free_port()}").status == 1


def test_a_route_that_awaits_the_race_passes_and_says_so(wavefill, monkeypatch):
    command = "check --gpu rtx-pro-6000 --model deepseek-v4-flash -- --tp 4"
    assert (done := wavefill(command)).status == 0 and "is decided at start" in done.out
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    assert "is decided at start" not in wavefill(command).out
