"""Compares each dense attention layer's result with stock's, on the same inputs, inside a server.

Log-probabilities add up the rounding of every layer. This shows one key too few in one layer.
Exits 1 if a layer's worst request differs by more than two kernels' tolerances.
"""

import json
import sys

from options import has_short_window, parse_options
from server import Server, prompts, provenance

from sglang_wavefill.ops.common.selftest import TOLERANCE

LENGTHS = (1, 5, 120, 127, 128, 129, 700, 2_304)
LAYERS, NEW_TOKENS, GRAPHED = 4, 16, 2
MAX_DIFFERENCE = 2 * TOLERANCE


def main() -> int:
    args = parse_options(__doc__)
    inputs = [p[:n] for p, n in zip(prompts(len(LENGTHS), max(LENGTHS)), LENGTHS, strict=True)]
    shape = {
        "batches": [len(inputs)],
        "graphs": [GRAPHED],
        "tokens": max(LENGTHS),
        "layers": args.layers or LAYERS,
    }
    shim = "seed audit" + " window" * has_short_window(args)
    with Server(args, "audit", ours=True, shim=shim, route="ours", **shape) as server:
        server.wait_until_ready()
        # The batch is past the largest graph, so that Python sees each call.
        server.generate(inputs, NEW_TOKENS)
        server.generate(inputs[-GRAPHED:], NEW_TOKENS)

    differences: dict[str, list[float]] = {}
    for line in server.lines("audited layer"):
        *_, layer, difference = line.split()
        differences.setdefault(layer, []).append(float(difference))
    layers = {layer: {"calls": len(d), "worst": max(d)} for layer, d in differences.items()}
    print(layers)
    record = {"flags": server.flags, "layers": layers, "log": server.lines("wavefill active")}
    args.save.write_text(json.dumps(provenance(args) | record, indent=1) + "\n")
    return 0 if layers and all(d["worst"] <= MAX_DIFFERENCE for d in layers.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
