"""With a GPU, a brief benchmark and A/B. Without one, a plan and a kernel in an interpreter."""

import argparse
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from sglang_wavefill.engines.sglang.args import DEFAULT_PORT
from sglang_wavefill.errors import Failed, Unsupported

from . import ab, plan

BRIEF_BENCH = "--tp 4 --layer c4,c128 --batch 1,8,32,64,96,128,136,256"
OFFLINE_PLAN = "--gpu rtx-pro-6000 --model deepseek-v4-flash --tp 4 --batch 1,48,64,80,96"
BRIEF_AB = "--rounds 3 --concurrency 8,32 --requests 2 --tokens 128 --prompt-tokens 4096"
# Eight layers of Llama-3-8B's attention and little else. With its cache it takes about 7 GB.
SMALL_MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
    "num_hidden_layers": 8, "hidden_size": 4_096, "intermediate_size": 1_024, "vocab_size": 32_000,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8_192,
}  # fmt: skip
SERVE_FLAGS = (
    "--load-format dummy --skip-tokenizer-init --max-total-tokens 160000 --max-running-requests 32 "
    "--cuda-graph-bs-decode 4 8 16 32 --disable-prefill-cuda-graph"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the interpreter even with a GPU")
    parser.add_argument("--no-ab", action="store_true", help="start no server, even with SGLang")


def run(args: argparse.Namespace) -> None:
    import torch

    if torch.cuda.is_available() and not args.cpu and os.environ.get("TRITON_INTERPRET") != "1":
        _bench()
        if not args.no_ab:
            _compare_servers()
        return
    _show("plan", plan, OFFLINE_PLAN)
    _interpret()


def _bench() -> None:
    """Run the benchmark in its own process, which frees the GPU before any server starts."""
    print(f"$ wavefill bench {BRIEF_BENCH}", flush=True)
    if subprocess.call([sys.executable, "-m", "sglang_wavefill", "bench", *BRIEF_BENCH.split()]):
        raise Failed("the benchmark did not finish")


def _compare_servers() -> None:
    if not find_spec("sglang"):
        print("\nThe A/B needs SGLang, which scripts/demo installs.")
        return
    print("\nSix starts of a small Llama with dummy weights take a few minutes.")
    print("Dummy weights show speed only. To test answers, run `wavefill ab` on a trained model.")
    port = next(port for port in range(DEFAULT_PORT, 1 << 16) if _is_free(port))
    with tempfile.TemporaryDirectory(prefix="wavefill-demo-") as model:
        Path(model, "config.json").write_text(json.dumps(SMALL_MODEL))
        serve = shlex.join([sys.executable, "-m", "sglang.launch_server", "--model-path", model])
        _show("ab", ab, f"{BRIEF_AB} -- {serve} --port {port} {SERVE_FLAGS}")


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _show(name: str, command: ModuleType, options: str) -> None:
    """Print a subcommand's line, and then run it."""
    print(f"$ wavefill {name} {options}", flush=True)
    parser, words = argparse.ArgumentParser(), shlex.split(options)
    command.add_arguments(parser)
    command.run(parser.parse_args(words, argparse.Namespace(words=[name, *words])))


def _interpret() -> None:
    """Check the sparse kernel against its reference, in Triton's interpreter."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined, just below.
    from sglang_wavefill.ops.common.selftest import TOLERANCE, relative_error
    from sglang_wavefill.ops.sparse.functions import sparse_decode
    from sglang_wavefill.ops.sparse.reference import SM_SCALE, ListShape, random_problem

    print("\nA C4 layer at 16 heads, in Triton's interpreter: requests of 640, 46 and 0 keys.")
    lists = [ListShape(256, 128, (128, 37, 0)), ListShape(64, 512, (512, 9, 0))]
    problem = random_problem(16, lists, "cpu")
    q, caches, reference = problem.q, problem.caches, problem.reference()
    for nsplit in (1, 4):
        result = sparse_decode(q, caches, sm_scale=SM_SCALE, sinks=problem.sinks, nsplit=nsplit)
        error = relative_error(result, reference)
        print(f"NSPLIT={nsplit}: relative error {error:.1e} against float64 (limit {TOLERANCE})")
        if error > TOLERANCE:
            raise Unsupported("the kernel does not match the reference")
    print("Nothing was timed: that needs a GPU.")
