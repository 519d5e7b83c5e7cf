"""The soak against a stand-in server with one fault at a time, its traffic and its gauges."""

import json
import os
import shutil
import sys
import time
from itertools import islice
from types import SimpleNamespace

import pytest

from sglang_wavefill.deploy.client import open_session
from tests.helpers import ROOT, overlay, run_python

SCRIPTS = ROOT / "scripts/server_bench"
FAULTS = {
    "status 500": "no error",
    "own abort": "no error",
    "short answer": "no error",
    "no logprobs": "no error",
    "traceback": "no error",
    "null": "no NaN",
    "NaN in warm-up": "no NaN",
    "no abort": "aborts",
    "padded prompt": "a one-token prompt",
    "truncated prompt": "the context limit",
    "no cache": "prefix-cache hits",
    "no retraction": "retraction",
    "no replay": "graph replays",
    "small batches": "batches beyond the largest graph",
    "overlap": "the overlap setting",
    "stock rank": "our kernels",
    "c4 routed": "our kernels",
    "no indexer": "our kernels",
    "graphs only": "our kernels",
    "fallback": "no fallback",
    "deaf listener": "compiles are seen",
    "our compile": "no compile of ours",
    **{
        name: f"no growth in {name}"
        for name in ("allocated", "reserved", "scheduler_rss", "http_rss")
    },
}


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


@pytest.fixture
def run_soak(monkeypatch, tmp_path):
    """The whole script, with few requests and no waits between them."""
    import server
    import soak
    import soak_traffic
    import soak_verdict

    def run(fault, words=""):
        (tmp_path / "sglang").mkdir()
        (tmp_path / "sglang/__init__.py").touch()
        shutil.copy(ROOT / "tests/stand_ins/soak_server.py", tmp_path / "sglang/launch_server.py")
        variables = {"PYTHONPATH": str(tmp_path), "FAULT": fault}
        monkeypatch.setattr(os, "environ", os.environ | variables)
        saved = tmp_path / "soak.json"
        command = f"x --heads 16 --seconds 0 --work {tmp_path} --save {saved} {words}"
        monkeypatch.setattr(sys, "argv", command.split())
        return soak.main(), json.loads(saved.read_text())

    monkeypatch.setattr("signal.signal", lambda *_: None)
    hurried = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: time.sleep(0.01))
    monkeypatch.setattr(server, "time", hurried)
    monkeypatch.setattr(soak, "provenance", lambda _: {"format_version": 1})
    monkeypatch.setattr(soak, "warm_up_batches", lambda _: [[[1]]])
    monkeypatch.setattr(soak, "LEGS", 1)
    monkeypatch.setitem(soak_verdict.MAX_GROWTH_MIB, "http_rss", 24)
    for name, value in (("MAX_RUNNING", 4), ("GRAPHS", [2]), ("SPREAD_S", 0)):
        monkeypatch.setattr(soak_traffic, name, value)
    return run


@pytest.mark.parametrize("overlap", ["on", "off"])
def test_a_sound_server_passes_and_the_engines_compiles_are_listed(run_soak, overlap):
    status, saved = run_soak("", f"--overlap {overlap} --seconds 0.4")
    assert (status, saved["unmet"], saved["format_version"]) == (0, [], 1)
    assert saved["seconds"]["soak"] >= 0.4
    assert bool(saved["multi_stream_calls"]) == (overlap == "on")
    assert saved["compiles"]["engine_after_warm_up"] == {"sglang.kernels.alloc": 1}
    assert saved["memory_mib"]["allocated"] == [600, 600]
    assert "--chunked-prefill-size 2048" in saved["flags"]


@pytest.mark.full(sample=4)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fails_its_own_requirement(run_soak, fault):
    status, saved = run_soak(fault)
    assert (status, saved["unmet"]) == (1, [FAULTS[fault]])


@pytest.mark.parametrize(("fault", "said"), [("crash", "failed: "), ("hang", "sent nothing")])
def test_a_lost_server_ends_the_soak_with_a_result(run_soak, monkeypatch, fault, said):
    import soak_load

    if fault == "hang":
        monkeypatch.setattr(soak_load, "open_session", lambda _: open_session(0.3))
    status, saved = run_soak(fault)
    assert (status, saved["unmet"]) == (1, ["a server that lasts"])
    assert said in saved["first_errors"][0]


def test_an_abort_for_want_of_memory_is_not_taken_for_ours():
    from soak_load import Tally
    from soak_traffic import Request

    tally, ending = Tally(), {"type": "abort", "status_code": 500}
    tally.add(Request([1], 9, 0, 1), {"finish_reason": ending, "completion_tokens": 5}, 4_096)
    assert (len(tally.errors), tally.aborted_while_decoding) == (1, 0)


def test_a_seed_fixes_the_traffic(monkeypatch):
    import soak_traffic

    monkeypatch.setattr(soak_traffic, "MAX_RUNNING", 4)
    first, again, other = ([*islice(soak_traffic.Traffic(s, 4_096).waves(), 4)] for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("limit", [4_096, 32_768])
def test_a_round_overfills_the_graphs_and_the_pool_with_requests_that_sglang_accepts(limit):
    from argparse import Namespace

    from flags import _pool_sizes
    from soak_traffic import GRAPHS, MAX_RUNNING, Traffic, pool_tokens, warm_up_batches

    waves = [wave.requests for wave in islice(Traffic(0, limit).waves(), 4)]
    assert all(len(r.prompt) + r.new_tokens <= limit for wave in waves for r in wave)
    prompts = [r.prompt for wave in waves for r in wave]
    prompts += [prompt for batch in warm_up_batches(limit) for prompt in batch]
    assert all(0 < len(prompt) < limit - 6 for prompt in prompts)

    slots, _ = _pool_sizes(Namespace(model=None, skip_prefill=False), pool_tokens(limit))
    kept = [[len(r.prompt) for r in wave if r.abort_after_s is None] for wave in waves]
    many = [sum(lengths) / MAX_RUNNING for lengths in kept if len(lengths) > GRAPHS[-1]]
    assert 4 * min(many) < slots < max(many)


def test_nvccs_kernels_are_named_from_their_caches(monkeypatch, tmp_path):
    from soak_gauges import NVCC_CACHES, nvcc_compiles

    for variable, *_ in NVCC_CACHES.values():
        monkeypatch.setenv(variable, str(tmp_path))
    gemms = [f"cache/kernel.sm90_fp8_gemm.{digit * 32}" for digit in "01"]
    for entry in (*gemms, f"sgl_kernel_jit_topk_v2_{'e' * 16}__arch_9.0a", "0.1/kernels/ab"):
        (tmp_path / entry).mkdir(parents=True)
    (tmp_path / "0.1/kernels/ab/device_kernel.cu").write_text("__global__ void mhc_post(int n);")
    expected = {"deep_gemm.sm90_fp8_gemm": 2, "sglang_jit.topk_v2": 1, "tilelang.mhc_post": 1}
    assert nvcc_compiles() == expected


GAUGED = """
import json, torch, triton, server_shim
from triton.backends.compiler import GPUTarget

@triton.jit
def kernel():
    pass

class Layer(torch.nn.Module):
    alt_streams = ["side"]

    def _compute_kv_to_cache(self, x, qkv_a):
        return x + qkv_a

gauges, layer, usage = server_shim.Gauges(), Layer(), {}
gauges.attach(None, torch.nn.Sequential(layer))
for stream in ("main", "side", "main"):
    torch.cuda.current_stream = lambda: stream
    assert layer._compute_kv_to_cache(1, qkv_a=2) == 3
for _ in range(2):
    triton.compile(triton.compiler.ASTSource(kernel, {}), target=GPUTarget("cuda", 90, 32))
gauges.report(usage)
print(json.dumps(usage["gauges"]))
"""


@pytest.mark.full
def test_the_shim_hears_a_compile_and_a_load_from_the_cache(tmp_path):
    (tmp_path / "gauged.py").write_text(GAUGED)
    path = [overlay("triton-3.6"), SCRIPTS]
    variables = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": tmp_path}
    done = run_python(tmp_path / "gauged.py", path=path, **variables)
    assert done.returncode == 0, done.stderr
    gauges = json.loads(done.stdout)
    assert (gauges["compiles"], gauges["multi_stream_calls"]) == ({"__main__.kernel": 2}, 1)
