"""Times `gqa_decode` and `mla_decode` beside a decoder's `prepare` and `run`, on the same keys.

    time_functions.py --context 8192 --save functions.json

A function makes its schedule on every call, so it should take about as long as those two together.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import triton

from sglang_wavefill import DenseDecoder, DenseSpec, gqa_decode, mla_decode
from sglang_wavefill.bench.timing import LAYERS, Timer, copies_for
from sglang_wavefill.ops.dense.params import DenseParams, KernelKey
from sglang_wavefill.ops.dense.reference import random_params, run_arguments, with_caches

SPECS = DenseSpec(16, 1, 576, 512, mla=True), DenseSpec(32, 8, 128, 128), DenseSpec(8, 1, 128, 128)
BATCHES = 1, 8, 32, 48, 64, 80, 96, 136, 256


def call_function(params: DenseParams) -> torch.Tensor:
    lists = params.indptr, params.indices
    if params.q_rope is None:
        return gqa_decode(params.q, params.k, params.v_or_rope, *lists)
    rope = {"q_rope": params.q_rope, "rope_cache": params.v_or_rope}
    return mla_decode(params.q, params.k, *lists, sm_scale=params.scale, **rope)


def measure(timer: Timer, decoder: DenseDecoder, batch: int, context: int) -> dict[str, float]:
    """Return the microseconds of each kind of call."""
    (spec,) = decoder.specs
    step = random_params(KernelKey(spec, torch.bfloat16, torch.bfloat16), [context] * batch, "cuda")
    copies = copies_for(batch * context * spec.kv_heads * spec.key_bytes)
    layers = [with_caches(step, torch.clone) for _ in range(copies)] * (LAYERS // copies)
    prepare = partial(decoder.prepare, decoder.plan(batch), step.indptr, step.indices)
    meta = prepare()
    calls = {
        "prepare": [prepare] * LAYERS,
        "run": [partial(decoder.run, meta, **run_arguments(params)) for params in layers],
        "function": [partial(call_function, params) for params in layers],
    }
    return {name: round(timer.microseconds(each), 2) for name, each in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8_192, help="keys in each request")
    parser.add_argument("--save", type=Path, required=True)
    args = parser.parse_args()
    timer, rows = Timer(), []
    for spec in SPECS:
        decoder = DenseDecoder(spec, "cuda", share_prefixes=False)
        for batch in BATCHES:
            us = measure(timer, decoder, batch, args.context)
            rows.append({"layer": str(spec), "batch": batch, "us": us})
            print(spec, batch, us, flush=True)
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    record = {"gpu": torch.cuda.get_device_name(), "versions": versions, "context": args.context}
    args.save.write_text(json.dumps(record | {"rows": rows}) + "\n")


if __name__ == "__main__":
    main()
