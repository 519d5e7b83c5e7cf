"""Soaks a V4 or dense server with requests that arrive, finish and abort at random.

Exits 1 on an error, a NaN, growth in memory or a compile of ours after the warm-up. It also does
so unless the server's own answers and log show each thing that the traffic is meant to cause.

It also takes --overlap on|off, for V4's multi-stream overlap or a dense model's overlap scheduler,
--seconds (default 180), --seed (default 0) and --graphs, the batch sizes to capture (default:
powers of two up to 64). Prompts reach up to --context-limit.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from typing import Any

from models import DSA
from options import parse_options
from server import Server, prompts, provenance
from soak_gauges import read_gauges
from soak_load import Load
from soak_traffic import GRAPHS, MAX_RUNNING, PREFILL_CHUNK, Traffic, pool_tokens, warm_up_batches
from soak_verdict import gather_evidence, unmet

# Every kind of layer appears more than once. Fewer layers make more steps, and so more batches.
LAYERS = 8
# Memory is read after each, which tells a leak from a single step up.
LEGS = 3


def parse_soak_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--overlap", choices=("on", "off"), default="on")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--graphs", type=int, nargs="+", default=GRAPHS)
    own, sys.argv[1:] = parser.parse_known_args()
    args = argparse.Namespace(**vars(parse_options(__doc__)), **vars(own))
    if args.model in DSA or args.speculate:
        parser.error("the soak is for V4 or a dense model, without speculation")
    args.context, args.layers = args.context_limit, args.layers or LAYERS
    return args


def soak(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    server.wait_until_ready()
    readings = [read_gauges(server)]
    url, limit = f"http://127.0.0.1:{server.port}", args.context_limit
    warm_up, load = Load(url, limit, args.timeout), Load(url, limit, args.timeout)
    traffic = Traffic(args.seed, limit)
    waves, one_round = traffic.waves(), len(traffic.patterns)

    began = time.monotonic()
    for batch in warm_up_batches(limit):
        server.generate(batch, 4, return_logprob=True)
    # A retracted request's answer is scored again as it resumes, in chunks of up to this size.
    server.generate(prompts(1, PREFILL_CHUNK + 1), 4, return_logprob=True, logprob_start_len=0)
    asyncio.run(warm_up.play(waves, one_round))
    readings.append(read_gauges(server))
    warm = time.monotonic()
    print(f"{server.log.parent}: warm after {warm - began:.0f} s, {readings[-1].memory_mib}")

    for leg in range(1, LEGS + 1):
        asyncio.run(load.play(waves, one_round, until=warm + args.seconds * leg / LEGS))
        readings.append(read_gauges(server))
        print(f"{server.log.parent}: {load.tally.finished} finished, {readings[-1].memory_mib}")
    seconds = {"warm_up": round(warm - began, 1), "soak": round(time.monotonic() - warm, 1)}
    largest_graph = max(args.graphs)
    evidence = gather_evidence(warm_up.tally, load.tally, readings, server.lines(""), largest_graph)
    if args.model:
        evidence["overlap_scheduler"] = readings[-1].overlap_scheduler
    missing = unmet(evidence, args.overlap == "on", largest_graph)
    return {"seconds": seconds, **evidence, "unmet": missing}


def main() -> int:
    args = parse_soak_options()
    record = provenance(args) | {"overlap": args.overlap, "seed": args.seed}
    os.environ["SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"] = str(int(args.overlap == "on"))
    shape = {
        "batches": [MAX_RUNNING],
        "graphs": args.graphs,
        "tokens": pool_tokens(args.context_limit),
        "layers": args.layers,
    }
    if args.model:
        # Its one-token pages never run out all at once, so SGLang is told to retract.
        os.environ |= {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "200"}
        shape["more_flags"] = "--disable-overlap-schedule" * (args.overlap == "off")
    arm = f"overlap-{args.overlap}"
    with Server(args, arm, ours=True, shim="seed gauge", route="ours", **shape) as server:
        try:
            outcome = soak(server, args)
        except (RuntimeError, OSError) as error:
            first_line = str(error).partition("\n")[0]
            print(server.failure(first_line), file=sys.stderr)
            outcome = {"first_errors": [first_line], "unmet": ["a server that lasts"]}
    record |= {"flags": server.flags, **outcome, "log": server.lines("wavefill active")}
    args.save.write_text(json.dumps(record, indent=1) + "\n")
    print(f"{arm}: unmet: {', '.join(outcome['unmet']) or 'nothing'}")
    return 1 if outcome["unmet"] else 0


if __name__ == "__main__":
    sys.exit(main())
