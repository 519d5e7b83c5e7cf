"""Times the attention of a step that decodes and prefills, whole in stock and divided with us.

It runs vLLM's own layers and metadata builders, as the tests build them, so start it from the
repository's root with that on PYTHONPATH. Times are in microseconds for each layer. `wall` is that
of an idle GPU that waits for the host, and `gpu` that of a host that is well ahead.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton

from sglang_wavefill.engines.vllm.backends import dense_steps
from tests.engines.vllm.in_release import dense_engine as dense
from tests.engines.vllm.in_release import engine

LAYERS_IN_A_STEP, ROUNDS, HEAD_START_CYCLES = 16, 7, 20_000_000
HEADS, KV_HEADS = 32, 8
ARMS = {"stock": math.inf, "wavefill": 0}


def start(backend: str, flags: list[str], requests: int, context: int) -> engine.Server:
    engine.CONTEXT, engine.MAX_REQUESTS = context, requests
    engine.LLAMA |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    engine.LLAMA |= {"hidden_size": HEADS * dense.DIM}
    dense.HEADS, dense.KV_HEADS = HEADS, KV_HEADS
    build = dense.mla_server if "MLA" in backend else dense.gqa_server
    server = build(Path(tempfile.mkdtemp()), *dense.within(backend), *flags)
    spec = server.layers[0].impl.key.spec
    token_bytes = len(server.layers) * spec.kv_heads * spec.key_bytes
    return server.allocate_caches((requests + 1) * context * token_bytes)


def one_step(server: engine.Server, decodes: int, context: int, prefill: int) -> Callable[[], None]:
    """Return a call that builds a step's metadata and runs its layers."""
    (first, later), rows, options = server.layers, decodes + prefill, {}
    batch = server.batch([context] * decodes + [prefill], [1] * decodes + [prefill])
    builder = server.groups[0][0].get_metadata_builder(0)
    common = first.impl.metadata_builder.step.common
    if first.impl.key.spec.mla:
        shapes = (dense.MLA_HEADS, dense.NOPE + dense.ROPE), (dense.RANK,), (1, dense.ROPE)
        inputs = [dense.normal(server, rows, *shape) for shape in shapes]
        options["output_shape"] = rows, dense.MLA_HEADS * dense.NOPE
    else:
        inputs = dense.gqa_inputs(server, rows)

    def run() -> None:
        with server.running(batch):
            metadata = builder.build(0, common)
            batch.metadata.update(dict.fromkeys(batch.metadata, metadata))
            first(*inputs, **options)  # Only a step's first layer packs the lists.
            for _ in range(LAYERS_IN_A_STEP - 1):
                later(*inputs, **options)

    return run


def time_step(run: Callable[[], None]) -> tuple[float, float]:
    """Return a layer's wall time and its GPU time."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    wall_us = (time.perf_counter() - started) * 1e6
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    first.record()
    run()
    last.record()
    last.synchronize()
    return wall_us / LAYERS_IN_A_STEP, first.elapsed_time(last) * 1e3 / LAYERS_IN_A_STEP


def compare(run: Callable[[], None]) -> dict[str, float]:
    """Return each arm's median times. The arms take turns, and the first round only compiles."""
    samples: dict[str, list[tuple[float, float]]] = {arm: [] for arm in ARMS}
    for _, (arm, least) in product(range(1 + ROUNDS), ARMS.items()):
        with patch.object(dense_steps, "MIN_MIXED_BYTES", least):
            samples[arm].append(time_step(run))
    return {
        f"{arm} {clock}": round(statistics.median(each[at] for each in times[1:]), 1)
        for at, clock in enumerate(("wall", "gpu"))
        for arm, times in samples.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stock", default="FLASH_ATTN", help="or TRITON_ATTN, or an MLA backend")
    add("--decodes", type=int, nargs="+", default=(4, 16, 63))
    add("--contexts", type=int, nargs="+", default=(1_024, 4_096, 16_384))
    add("--prefills", type=int, nargs="+", default=(600, 2_048))
    add("--save", type=Path, required=True)
    args, flags = parser.parse_known_args()
    longest = max(*args.contexts, max(args.decodes) + max(args.prefills))
    server = start(args.stock, flags, max(args.decodes) + 1, triton.next_power_of_2(longest))
    spec, rows = server.layers[0].impl.key.spec, list[dict[str, Any]]()
    for decodes, context, prefill in product(args.decodes, args.contexts, args.prefills):
        row = {"decodes": decodes, "context": context, "prefill": prefill}
        row["MiB read"] = decodes * context * spec.kv_heads * spec.key_bytes >> 20
        rows.append(row | compare(one_step(server, decodes, context, prefill)))
        print(rows[-1], flush=True)
    record = {"gpu": torch.cuda.get_device_name(), "stock": args.stock, "layer": str(spec)}
    args.save.write_text(json.dumps(record | {"flags": flags, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
