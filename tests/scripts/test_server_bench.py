"""The server benchmark's saved file, flags and shim, against stand-ins for servers."""

import gzip
import json
import subprocess
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from sglang_wavefill.ops.dense.decoder import DenseMetadata, MetadataBuffers
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, random_problem
from tests.helpers import ROOT, assert_matches


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/server_bench")


@pytest.fixture
def options(monkeypatch, tmp_path):
    from options import parse_options

    def parse(words):
        monkeypatch.setattr(sys, "argv", f"x {words} --work {tmp_path} --save out".split())
        return parse_options("", timed=True, vllm=True)

    return parse


@pytest.fixture
def start(monkeypatch, options):
    """A `Server` whose process is a line of Python."""
    import server
    from vllm_server import VllmServer

    def run(words, program="pass", ours=False, **shape):
        def launch(command, **how):
            launched.update(command=" ".join(command), environment=how["env"])
            return popen([sys.executable, "-c", program], **how)

        launched = {}
        monkeypatch.setattr(subprocess, "Popen", launch)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        kind = VllmServer if "vllm" in words else server.Server
        arm = kind(options(words), "arm", ours=ours, batches=[4], tokens=4_096, **shape)
        return arm, SimpleNamespace(**launched)

    popen = subprocess.Popen
    return run


def throughput_of(options, monkeypatch, tmp_path, generate=lambda *_: None):
    import throughput

    def server(*_, ours, **__):
        def rates(inputs, _):
            return [(1 + ours) * (1 if len(inputs) == 136 else len(inputs))]

        methods = {"wait_until_ready": list, "generate": generate, "reports": list, "rates": rates}
        return nullcontext(SimpleNamespace(flags="", **methods))

    monkeypatch.setattr(throughput, "Server", server)
    monkeypatch.setattr(throughput, "provenance", lambda _: {})
    monkeypatch.setattr(throughput, "profile_step", lambda _, inputs: len(inputs))
    monkeypatch.setattr(sys, "argv", f"x {options} --work . --save {tmp_path}/out.json".split())
    throughput.main()
    return json.loads((tmp_path / "out.json").read_text())


def test_a_shared_mix_prefills_each_prefix_before_its_requests(monkeypatch, tmp_path):
    sent = []
    options = "--model llama-3-8b --mix 6x5@2x100"
    saved = throughput_of(options, monkeypatch, tmp_path, lambda inputs, _: sent.append(inputs))
    assert [(row["prompts"], row["batch"]) for row in saved["rows"]] == [("6x5@2x100", 6)]
    assert [*map(len, sent)] == [2, 2, 6, 6]
    assert [len({tuple(each[:end]) for each in sent[-1]}) for end in (100, 105)] == [2, 6]


def test_v4_throughput_keeps_its_keys_and_profiles_each_fall(monkeypatch, tmp_path):
    saved = throughput_of("--heads 16", monkeypatch, tmp_path)
    assert saved["rows"][0]["tokens_per_second"] == {"dsv4": [48, 48], "wavefill": [96, 96]}
    assert saved["profiles"] == {"128": 128, "136": 136}


def test_a_profile_counts_only_whole_replays(tmp_path):
    from step_profile import summarise_trace

    kernels = [(1, "b", 0, 9), (2, "a", 10, 2), (2, "b", 11, 4), (3, "a", 20, 4), (3, "b", 21, 4)]
    events = [
        {"cat": "kernel", "args": {"correlation": launch}, "name": name, "ts": start, "dur": us}
        for launch, name, start, us in kernels
    ]
    trace = tmp_path / "trace.json.gz"
    trace.write_bytes(gzip.compress(json.dumps({"traceEvents": [*events, {"ph": "M"}]}).encode()))
    assert summarise_trace(trace) == {"step_us": 5, "kernel_us": {"b": 4, "a": 3}}


@pytest.mark.parametrize(
    "words",
    [
        "--heads 16 --context 32768 --skip-prefill",
        "--model deepseek-v3.2 --speculate",
        "--model llama-3-8b --speculate",
    ],
)
def test_the_arms_differ_only_in_the_backend(start, words):
    (stock, theirs), (ours, mine) = (start(words, ours=ours) for ours in (False, True))
    with stock, ours:
        assert ours.flags == f"--attention-backend wavefill {stock.flags}"
        assert mine.environment == theirs.environment


def test_true_experts_are_a_ranks_share(start, tmp_path):
    server, _ = start("--heads 16 --true-experts")
    with server:
        config = json.loads((tmp_path / "arm/config.json").read_text())
    assert (config["n_routed_experts"], config["moe_intermediate_size"]) == (256, 512)


def test_only_a_check_has_its_drafts_accepted(start, tmp_path):
    for accept in (False, True):
        server, launched = start("--model llama-3-8b --speculate", accept_drafts=accept)
        with server:
            assert ("SGLANG_SIMULATE_ACC_LEN" in launched.environment) == accept
    assert f"--speculative-draft-model-path {tmp_path}/arm/draft" in launched.command
    draft = json.loads((tmp_path / "arm/draft/config.json").read_text())
    assert (draft["architectures"], draft["num_hidden_layers"]) == (["LlamaForCausalLMEagle"], 1)


@pytest.mark.parametrize(
    "words",
    [
        "mixtral --speculate",
        "llama-3-8b --skip-prefill",
        "mixtral --bf16-cache",
        "deepseek-v3.2 --fp8-cache",
        "wide-mla --ranks dcp",
        "wide-mla --engine vllm --ranks tp",
        "mixtral --true-experts",
    ],
)
def test_options_that_a_model_lacks_are_refused(options, words):
    with pytest.raises(SystemExit):
        options(f"--model {words}")


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("print('out of memory')", r"(?s)did not start\. .*out of memory"),
        ("import time; time.sleep(60)", "did not start in 0 s"),
    ],
)
def test_a_failed_start_shows_its_log(start, program, message):
    server, _ = start(f"--heads 64 --timeout {0 if 'sleep' in program else 60}", program)
    with server, pytest.raises(RuntimeError, match=message):
        server.wait_until_ready()


def test_one_failure_does_not_wait_for_the_other_servers():
    from server import on_each

    stopped = threading.Event()
    with pytest.raises(ZeroDivisionError):
        on_each(lambda job: job(), {"slow": stopped.wait, "failing": lambda: 1 / 0})
    stopped.set()


def test_the_broken_arm_loses_keys_and_leaves_the_engines_lists_alone():
    from server_shim import misread_keys, skip_keys

    slots, lengths = torch.arange(80, dtype=torch.int32), torch.tensor([40, 40])
    for layout, kept in (("v4", 16), ("dsa", 40)):
        cache = SparseCache(torch.empty(0), 1, slots.view(2, 40), lengths, layout)
        (*_, (broken,)), named = skip_keys(None, None, slots, [cache], q_rope="rope")
        assert int((broken.indices >= 0).sum()) == kept and named == {"q_rope": "rope"}

    meta = DenseMetadata(None, MetadataBuffers(torch.tensor([0, 5, 45]), slots, None), None, 0)
    (_, broken), _ = misread_keys(None, meta)
    assert broken.buffers.kv_indices[:45].tolist() == [0] * 5 + [*range(5, 13)] + [5] * 32
    assert slots.tolist() == [*range(80)]


@pytest.mark.parametrize(
    ("words", "gaps", "status"),
    [
        ("--heads 16", {"broken": 9}, 0),
        ("--heads 16", {"wavefill": 9, "broken": 9}, 1),
        ("--heads 16", {}, 1),
        ("--heads 16 --context 4096", {"broken": 9}, 1),
        ("--heads 16 --context 4096", {"broken": 9, "broken-indexer": 9}, 0),
        ("--model llama-3-8b --context 4096", {"broken": 9}, 0),
        ("--model llama-3-8b --context 4096", {"broken": 9, "share saved": 0}, 1),
        ("--model deepseek-v3.2", {"wavefill": (2, 3), "exact": (2, 3), "broken": 19}, 0),
        ("--model deepseek-v3.2", {"wavefill": (2, 3), "broken": 19}, 1),
        (
            "--model deepseek-v3.2 --bf16-cache",
            {"wavefill": (2, 3), "exact": (2, 3), "broken": 19},
            0,
        ),
    ],
)
def test_the_check_must_notice_each_broken_arm(monkeypatch, options, tmp_path, words, gaps, status):
    import logprobs

    def server(_, arm, **__):
        reports = {"flags": "", "reports": list, "share_saved": lambda: gaps.get("share saved", 1)}
        return nullcontext(SimpleNamespace(gap=gaps.get(arm, 1), **reports))

    def decode(server, context):
        small, large = server.gap if isinstance(server.gap, tuple) else (0, server.gap)
        return {logprobs.SMALL: small, logprobs.LARGE: large}

    args = options(words)
    args.save = tmp_path / "out.json"
    monkeypatch.setattr(logprobs, "parse_options", lambda _, **__: args)
    monkeypatch.setattr(logprobs, "Server", server)
    monkeypatch.setattr(logprobs, "decode", decode)
    monkeypatch.setattr(logprobs, "step_gaps", lambda ours, theirs: [abs(ours - theirs)])
    monkeypatch.setattr(logprobs, "provenance", lambda _: {})
    assert logprobs.main() == status


@pytest.mark.parametrize("layout", ["dsa", "dsa_bf16"])
def test_the_exact_arm_attends_as_the_reference_and_leaves_prefill_alone(monkeypatch, layout):
    from exact_attention import on_bf16_rows, on_fp8_rows

    problem = random_problem(4, [ListShape(1, 64, (64, 9))], "cpu", layout=layout)
    (cache,) = problem.caches
    slots = cache.indices.masked_fill(torch.arange(64) >= cache.lengths[:, None], -1)
    q, rows = problem.q, cache.pages[:, None]
    attend, operands = on_fp8_rows, {"q_all": q, "kv_cache": rows, "page_table_1": slots}
    if layout == "dsa_bf16":
        attend, operands = on_bf16_rows, {"q_nope": q[..., :512], "q_rope": q[..., 512:]}
        operands |= {"page_table": slots, "cache_seqlens": cache.lengths}
        operands["kv_cache"] = rows.view(torch.bfloat16)
    operands |= {"sm_scale": SM_SCALE, "v_head_dim": 512}
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert_matches(attend(None, None, **operands).squeeze(1), problem.reference())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert attend(lambda *_, **__: "stock", None, **operands) == "stock"


@pytest.mark.parametrize(
    ("ranks", "expected"), [("tp", [(6, None)]), ("dp", [(1, 0)] * 4 + [(1, 1)] * 2)]
)
def test_data_parallel_ranks_prefill_one_prompt_at_a_time(monkeypatch, ranks, expected):
    import two_ranks

    def generate(_, inputs, __, routed_dp_rank=None):
        sent.append((len(inputs), routed_dp_rank))
        return inputs

    sent = []
    monkeypatch.setattr(two_ranks.Server, "__init__", lambda *_: None)
    monkeypatch.setattr(two_ranks.Server, "generate", generate)
    two_ranks.TwoRankServer(SimpleNamespace(ranks=ranks)).prefill([[n] for n in range(6)])
    assert sent == expected


def test_vllms_two_ranks_pass_for_two_hosts(monkeypatch, options):
    import two_ranks

    nodes = []
    monkeypatch.setattr("server.start_group", lambda *node: nodes.append(node))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    args = options("--engine vllm --model wide-mla --ranks dcp")
    two_ranks.ContextParallelVllmServer(args, "arm", ours=True, batches=[4], tokens=64)
    (first, _, host), (second, _, other) = nodes
    assert first[:-1] == second[:-2] and (first[-1], *second[-2:]) == ("0", "1", "--headless")
    assert "-dcp" in first and host["NCCL_HOSTID"] != other["NCCL_HOSTID"]


def test_long_prompts_share_all_but_their_ends():
    from logprobs import CONTEXT, mixed_prompts

    short, first, second, *_ = mixed_prompts(32_768)
    assert (len(short), len(first), len(second)) == (5, 32_768, 32_768)
    assert first[:-CONTEXT] == second[:-CONTEXT]
    assert [first[-CONTEXT:], second[-CONTEXT:]] == mixed_prompts(CONTEXT)[1:3]
    assert first[-CONTEXT] != second[-CONTEXT]


def test_filled_caches_hold_keys_of_unit_scale():
    from random_caches import FP8, fill_dsa, fill_v4

    def std(data, scale):
        return float((data.view(FP8).float() * scale).std())

    torch.manual_seed(0)
    v4, index = (torch.zeros(3, size, dtype=torch.uint8) for size in (37_440, 8_448))
    dsa = torch.zeros(3 * 64, 1, 656, dtype=torch.uint8)
    fill_v4(None, SimpleNamespace(page_size=64, kv_buffer=[v4]))
    bf16 = torch.zeros(3 * 64, 1, 576, dtype=torch.bfloat16)
    pool = SimpleNamespace(page_size=64, kv_buffer=[dsa, bf16], index_k_with_scale_buffer=[index])
    fill_dsa(None, pool)
    stds = [
        std(v4[:, 576 : 576 + 448], 2.0 ** (v4[:, 576 * 64 + 8, None].float() - 127)),
        std(dsa[..., :512], dsa[..., 512:516].view(torch.float32)),
        std(index[:, :8_192], index[:, -4:].view(torch.float32)),
        float(dsa[..., 528:].view(torch.bfloat16).std()),
        float(bf16.std()),
    ]
    assert stds == pytest.approx([1] * 5, abs=0.1)


def test_vllms_arms_differ_only_in_the_flag(start):
    words = "--engine vllm --model deepseek-v2-lite --stock TRITON_MLA"
    (stock, launched), (ours, _) = start(words), start(words, ours=True)
    with stock, ours:
        assert launched.command.startswith("vllm serve ")
        assert "-ac.backend_per_kind.mla_attention=TRITON_MLA" in stock.flags
        assert ours.flags == f"--attention-backend CUSTOM {stock.flags}"


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("--model llama-3-8b --fp8-cache", "--kv-cache-dtype fp8_e4m3"),
        ("--engine vllm --model llama-3-8b --fp8-cache", "--kv-cache-dtype fp8"),
        ("--engine vllm --model deepseek-v3.2", "--kv-cache-dtype fp8"),
        ("--engine vllm --model deepseek-v3.2 --speculate", "-sc.method=mtp"),
        ("--engine vllm --model llama-3-8b --speculate", "--cudagraph-capture-sizes 16"),
    ],
)
def test_an_option_reaches_the_engine(start, words, flag):
    server, launched = start(words)
    with server:
        assert f" {flag} " in f"{launched.command} "


def test_vllms_verify_is_compared_by_its_likeliest_tokens(start, monkeypatch):
    from logprobs import mean_gap

    def post(path, body):
        sent.append(body)
        steps = {"token_logprobs": [-1], "tokens": ["a"], "top_logprobs": [{"a": -1, "b": -2}]}
        if path == "metrics":
            return f'vllm:spec_decode_num_drafts_total{{engine="0"}} {len(sent)}.0\n'.encode()
        return json.dumps({"choices": [{"index": 0, "logprobs": steps}]})

    sent, (server, _) = [], start("--engine vllm --model llama-3-8b --speculate")
    monkeypatch.setattr(server, "post", post)
    with server:
        (answer,) = server.generate([[1]], 1, token_ids_logprob=[7, 8])
    assert {"logprobs": 2}.items() <= sent[2].items() and "logprob_token_ids" not in sent[2]
    assert answer["spec_verify_ct"] == 4
    assert mean_gap(answer["output_token_ids_logprobs"][0], [(-5, "c"), (-2, "a")]) == 2


def test_vllms_exact_arm_finds_its_keys_through_the_block_table(monkeypatch):
    from server_shim import attend_exactly

    problem = random_problem(4, [ListShape(1, 64, (64, 9))], "cpu", layout="dsa")
    (cache,), size = problem.caches, 4
    padded = torch.nn.functional.pad(cache.pages, (0, 0, 0, -len(cache.pages) % size))
    pages = padded.unflatten(0, (-1, size))
    positions = cache.indices.masked_fill(torch.arange(64) >= cache.lengths[:, None], -1)
    table = torch.arange(len(pages)).flip(0)[None]
    impl = SimpleNamespace(topk_indices_buffer=positions, scale=SM_SCALE, kv_lora_rank=512)
    step = SimpleNamespace(
        block_table=table, block_size=size, req_id_per_token=torch.zeros(2).int()
    )
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    out, _ = attend_exactly(impl, None, problem.q.split([512, 64], 2), pages.flip(0), step, None)
    assert_matches(out, problem.reference())
