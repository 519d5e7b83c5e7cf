"""What `wavefill check` foresees of a vLLM server, and how it finds one's command."""

import json

import pytest

from .test_check import LLAMA, check  # noqa: F401
from .test_check_sparse import routes

FLAG = "--attention-backend wavefill"
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'


@pytest.fixture
def predicted(check, tmp_path):  # noqa: F811
    def run(model, words=FLAG, gpu="h100", **options):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        return check(f"--gpu {gpu} -- vllm serve {model} {words}", **options)

    return run


@pytest.mark.parametrize(
    ("flag", "ours"),
    [
        ("--attention_backend=Custom", True),
        ("-ac.backend WAVEFILL", True),
        ('--attention-config {"backend":"wavefill"}', True),
        ("--attention-backend FLASHINFER", False),
    ],
)
def test_the_flag_in_any_spelling(predicted, flag, ours):
    found = predicted("llama-3-70b", f"-tp 8 {flag}")
    assert found["ok"] and (found["engine"], found["facts"]["engine"]) == ("vllm", "vLLM 0.35.0")
    assert found["facts"]["attention"].startswith("8/1x128")
    assert any("lacks" in warning for warning in found["warnings"]) != ours


@pytest.mark.parametrize(
    ("words", "entries"),
    [
        ("--max-model-len 32k", 512 * 32_000),
        ("--max_model_len=32K --max-num-seqs 100", 100 * 32_768),
        ("--max-model-len auto -cc.max_cudagraph_capture_size 70", 64 * 8_192),
        ("--cudagraph-capture-sizes 3 9", 9 * 8_192),
        ("-cc.max_decode_cudagraph_capture_requests 700", 700 * 8_192),
        ("-cc.decode_cudagraph_capture_request_sizes [3,9,99] --max-num-seqs 16", 9 * 8_192),
        ("-cc.decode_cudagraph_capture_request_sizes []", 0),
        (f"{MTP} -cc.max_decode_cudagraph_capture_tokens 60", 20 * 8_192),
        ("--enforce-eager", 0),
    ],
)
def test_index_lists_follow_the_graphs(predicted, words, entries):
    found = predicted(LLAMA | {"max_position_embeddings": 8_192}, words)
    assert found["ok"] and found["index_list_bytes"] == 4 * entries


@pytest.mark.parametrize(
    ("model", "words", "said"),
    [
        ("llama-3-8b", "-tp 16 -dcp 2", "context parallelism without MLA"),
        ("deepseek-v3", f"-tp 8 -dcp 2 {MTP}", "context parallelism with speculative"),
        ("deepseek-v3", "-tp 8 -pcp 2", "prefill context parallelism"),
        ("deepseek-v3.2", "-tp 8 -dcp 2", "context parallelism of a sparse model"),
        ("deepseek-v4-flash", "-tp 4 -dcp 2", "context parallelism of a sparse model"),
        (LLAMA | {"head_dim": 192, "v_head_dim": 128}, "", "values of another width"),
        ("llama-3-8b", "-ac.backend_per_kind.full_attention=b12x", "B12X, which we do not extend"),
        ("llama-3-8b", "--ubatch-size 2", "dual batch overlap"),
        ("llama-3-8b", "--worker-cls my.Worker", "worker"),
        ("llama-3-8b", "-sc.method ngram --spec-tokens 16", "past the limit of 15"),
        ("llama-3-8b", "--kv-sharing-fast-prefill", "fast-prefill"),
        ("llama-3-8b", "--kv-cache-dtype nvfp4", "a KV cache in nvfp4"),
        ("llama-3-8b", "--dtype float32", "float32"),
        ("llama-3-8b", "--max-model-len 2M", "lower --max-num-seqs"),
        ("llama-3-8b", "-tp 3", "heads"),
        ("gemma-3-12b", MTP, "images attend both ways"),
        ({"model_type": "gemma3", "text_config": LLAMA}, MTP, "images attend both ways"),
        (LLAMA | {"rswa_window": 128}, "", "not simply causal"),
        (LLAMA | {"attn_config": {"alibi": True}}, "", "ALiBi"),
        ("deepseek-v4-flash", "-tp 4 --dtype half", "not bfloat16"),
        ("deepseek-v4-flash", "-tp 4 --kv-cache-dtype bfloat16", "not V4's packed FP8"),
    ],
)
def test_a_server_that_would_keep_stock_fails(predicted, model, words, said):
    (problem,) = predicted(model, words)["problems"]
    assert said in problem and "would keep stock" in problem


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"model_type": "minimax_m3"}, "sparse"),
        ({"model_type": "llama4_text", "attention_chunk_size": 8}, "chunked"),
    ],
)
def test_a_kind_of_layer_that_we_lack_stays_stock(predicted, changes, kind):
    found = predicted(LLAMA | changes)
    by_kind = {layer["layer"]: layer["route"] for layer in found["layers"]}
    assert found["ok"] and by_kind == {"full": "ours", kind: "stock"}


def test_a_backend_that_we_lack_keeps_only_its_own_kind_of_layer(predicted):
    found = predicted("gemma-3-12b", "-ac.backend_per_kind.sliding_window=FLEX_ATTENTION")
    by_kind = {layer["layer"]: layer["route"] for layer in found["layers"]}
    assert by_kind == {"full": "ours", "window": "stock"}


def test_context_parallel_ranks_gather_their_heads_and_divide_the_keys(predicted):
    words = "-tp 8 --kv-cache-dtype fp8 --max-model-len 64K"
    whole, shared = (predicted("deepseek-v3", f"{words} -dcp {n}", "rtx-pro-6000") for n in (1, 4))
    assert shared["ok"] and shared["facts"]["attention"].startswith("MLA 64 FP8")
    assert shared["index_list_bytes"] * 4 == whole["index_list_bytes"]


def test_what_the_card_or_the_release_decides(predicted):
    assert "Triton" in predicted("deepseek-v3", gpu="rtx-pro-6000")["layers"][0]["reason"]
    assert predicted("deepseek-v3", "-ac.backend_per_kind.mla_attention=TRITON_MLA")["ok"]
    assert predicted("gemma-3-12b", "")["ok"]
    text_only = "gemma-3-12b", f"--language-model-only {MTP}"
    assert "verify 3" in predicted(*text_only, gpu="rtx-pro-6000")["facts"]["attention"]
    mla = "deepseek-v3", f"-tp 8 {MTP}", "rtx-pro-6000"
    assert predicted(*mla)["ok"]
    assert "drafts as prefill" in predicted(*mla, vllm="0.26.0")["problems"][0]
    assert "images attend both ways" in predicted(*text_only, vllm="0.26.0")["problems"][0]
    assert "vLLM 0.20.1 is too old" in predicted("llama-3-8b", vllm="0.20.1")["problems"][0]


def test_v4_is_routed_as_in_sglang(predicted, check, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    found = predicted("deepseek-v4-flash", "--kv-cache-dtype fp8 --max-num-seqs 256")
    sizes = " ".join(map(str, (1, 2, 4, *range(8, 257, 8))))
    theirs = check(f"--gpu h100 --model deepseek-v4-flash -- --cuda-graph-bs {sizes}")
    assert found["ok"] and routes(found, "indexer") == [("ours", 1, 256)]
    assert len(routes(found, "c4") + routes(found, "c128")) > 2
    assert all(routes(found, kind) == routes(theirs, kind) for kind in ("c4", "c128"))
    verifying = predicted("deepseek-v4-flash", f"-tp 4 {MTP}")
    assert "verify 3" in verifying["facts"]["attention"]
    assert routes(verifying, "indexer") == [("ours", 1, 512 // 3)]


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("VLLM_PLUGINS", "", "VLLM_PLUGINS must list wavefill"),
        ("VLLM_PLUGINS", "other, wavefill", "VLLM_PLUGINS must list wavefill"),
        ("VLLM_PLUGINS", "other,wavefill", None),
        ("SGLANG_PLUGINS", "other", None),
        ("VLLM_BATCH_INVARIANT", "1", "VLLM_BATCH_INVARIANT"),
        ("VLLM_BATCH_INVARIANT", "0", None),
    ],
)
def test_vllms_variables(predicted, monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    problems = predicted("llama-3-8b")["problems"]
    assert said in problems[0] if said else not problems


@pytest.mark.parametrize(
    "text",
    [
        "#!/bin/sh\nTP=2\nexec /opt/bin/vllm serve llama-3-8b -tp $TP --api-key one two\n",
        "python3 -m vllm.entrypoints.openai.api_server --model llama-3-8b --tensor-parallel 2\n",
        "[Service]\nEnvironment=TP=2\nExecStart=/bin/sh -c 'vllm serve -tp ${TP} llama-3-8b'\n",
        "[Service]\nExecStart=/opt/bin/vllm serve llama-3-8b \\\n -tp=2 $WAVEFILL_FLAGS\n",
    ],
)
def test_scripts_and_units(check, tmp_path, text):  # noqa: F811
    (file := tmp_path / "serve").write_text(text)
    found = check(f"--gpu h100 --what-if --script {file}")
    assert found["ok"] and found["engine"] == "vllm" and "two" not in found["facts"]["arguments"]
    assert found["facts"]["attention"].startswith("16/4x128")


@pytest.mark.parametrize(
    ("words", "engine"),
    [("-- -tp 2", "vllm"), ("--engine vllm", "vllm"), ("-- --tensor-parallel-size 2", "sglang")],
)
def test_arguments_alone(check, words, engine):  # noqa: F811
    assert check(f"--gpu h100 --model llama-3-8b {words}")["engine"] == engine


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-ac.backend FLASHINFER", "vLLM refuses --attention-backend beside"),
        ("-cc {broken", "is not a JSON object"),
        ("-cc.cudagraph_capture_sizes '[1,\"a\"]'", "has 'a', which is not a positive number"),
        ("--max-model-len 32x", "'32x' is not a positive number"),
        ("-sc.method", "-sc.method needs a value"),
        ("-cc.cudagraph_mode $(mode)", "line 1: only running this line would give an argument"),
    ],
)
def test_a_mistake_is_named(wavefill, tmp_path, words, said):
    (file := tmp_path / "serve.sh").write_text(f"vllm serve llama-3-8b {FLAG} {words}\n")
    done = wavefill(f"check --gpu h100 --script {file}")
    assert done.status == 2 and said in done.err
