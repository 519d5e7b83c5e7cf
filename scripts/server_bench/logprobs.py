"""Do our decode log-probabilities agree with stock's as well as stock's agree with themselves?

Each arm decodes the same prompts in large batches and in small ones. Every comparison crosses
batch sizes, so stock against stock is the noise that an operator already accepts. Exits 1 unless
our arm is within that noise and an arm with a broken kernel is not.

With a longer --context, the prompts share all but their last tokens, so that one prefill and one
copy serve them all. A sparse model then gets a second arm that must fail, with a broken indexer.
A dense model's status must show that it read the prefix once for several requests.

A kernel shares much of its rounding with itself. On DSA that leaves stock's noise so small that
even a server which attends in float64 is outside it. There an arm must be as near to that server as
stock is.

With --speculate, the engine is told to accept every draft. It would reject nearly all of a random
model's, and only the first row of a verify step would ever reach an answer.

With --ranks, each arm is two real ranks. Under data-parallel attention every small batch leaves one
of them idle. Under vLLM's context parallelism each holds half of every request's keys.
"""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from models import DENSE, DSA
from options import has_short_window, parse_options
from server import Server, on_each, prompts, provenance
from two_ranks import ContextParallelVllmServer, TwoRankServer
from vllm_server import VllmServer

SMALL, LARGE = 4, 64
LAYERS, CONTEXT, NEW_TOKENS = 4, 2_304, 16
PROBED_TOKENS = list(range(100, 30_000, 500))
# Allows for sampling noise in two means over a few hundred steps.
MAX_OF_STOCK_NOISE = 1.25
HOPPER_DEFAULT = "fa3"
ARMS: dict[str, dict[str, Any]] = {
    "stock": {"ours": False, "shim": "seed"},
    "wavefill": {"ours": True, "shim": "seed", "route": "ours"},
    "broken": {"ours": True, "shim": "seed break", "route": "ours"},
}
BROKEN_INDEXER = {"ours": True, "shim": "seed invert", "route": "ours"}
EXACT = {"ours": False, "shim": "seed exact"}


def control_arm(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of a stock arm that, like ours, changes only the decode kernel."""
    flag = f"--attention-backend {args.stock or HOPPER_DEFAULT} --decode-attention-backend"
    flag = "--dsa-decode-backend" if args.model in DSA else flag
    shim = "seed" + " window" * ((args.model, args.control) == ("gpt-oss", "triton"))
    return {"ours": False, "shim": shim, "more_flags": f"{flag} {args.control}"}


def shared_tokens(context: int) -> int:
    return max(context - CONTEXT, 0)


def mixed_prompts(context: int) -> list[list[int]]:
    """Return long prompts with a shared prefix, and some short ones.

    The short ones leave the window, the top-k and the C128 list partly empty.
    """
    shared = prompts(1, shared_tokens(context), seed=1)[0]
    own = prompts(LARGE, context - len(shared))
    return [shared + p if i % 4 else p[: 5 + 9 * i] for i, p in enumerate(own)]


def decode(server: Server, context: int) -> dict[int, list[Any]]:
    server.wait_until_ready()
    inputs = mixed_prompts(context)
    if shared := shared_tokens(context):
        server.prefill([inputs[1][: shared + 1]])
    server.prefill(inputs)  # All runs then share the cached prefixes.
    options = {"return_logprob": True, "token_ids_logprob": PROBED_TOKENS}
    return {
        batch: [
            answer
            for first in range(0, LARGE, batch)
            for answer in server.generate(inputs[first : first + batch], NEW_TOKENS, **options)
        ]
        for batch in (SMALL, LARGE)
    }


def step_gaps(ours: list[Any], theirs: list[Any]) -> list[float]:
    """Return the mean gap at each decode step whose earlier tokens match.

    Step 0 is left out, because it comes from prefill.
    """
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        for step in range(1, NEW_TOKENS):
            if a["output_token_logprobs"][step - 1][1] != b["output_token_logprobs"][step - 1][1]:
                break
            gaps.append(mean_gap(*(each["output_token_ids_logprobs"][step] for each in (a, b))))
    return gaps


def mean_gap(ours: list[Any], theirs: list[Any]) -> float:
    """Return the mean distance between two lists of a log-probability and its token.

    Where they list the likeliest tokens, one that `theirs` lacks counts as its least likely.
    """
    by_token = {token: logprob for logprob, token, *_ in theirs}
    least = min(by_token.values())
    return statistics.fmean(abs(x - by_token.get(token, least)) for x, token, *_ in ours)


def gaps_across_batches(run: dict[int, list[Any]], baseline: dict[int, list[Any]]) -> list[float]:
    gaps = step_gaps(run[LARGE], baseline[SMALL])
    return gaps if run is baseline else gaps + step_gaps(run[SMALL], baseline[LARGE])


def judge(runs: dict[str, dict[int, list[Any]]], baseline: str) -> dict[str, dict[str, Any]]:
    """Return each arm's gap from the baseline, and whether that is as small as stock's."""
    gaps = {name: gaps_across_batches(run, runs[baseline]) for name, run in runs.items()}
    limit, arms = MAX_OF_STOCK_NOISE * statistics.fmean(gaps["stock"]), {}
    for name, each in gaps.items():
        mean = statistics.fmean(each)
        arms[name] = {"steps": len(each), "mean_gap": mean, "worst_gap": max(each)}
        arms[name]["agrees"] = mean <= limit
        print(name, "from", baseline, arms[name])
    return arms


def main() -> int:
    args = parse_options(__doc__, vllm=True)
    start = TwoRankServer if args.ranks else Server
    if args.engine == "vllm":
        start = ContextParallelVllmServer if args.ranks else VllmServer
    context = args.context or CONTEXT
    shared = shared_tokens(context)
    shape = {
        "batches": (SMALL, LARGE),
        "layers": args.layers or LAYERS,
        "tokens": context - shared + shared // LARGE + NEW_TOKENS,
        "accept_drafts": True,
    }
    chosen = dict(ARMS)
    if has_short_window(args):
        chosen["stock"] = ARMS["stock"] | {"shim": "seed window"}
    if shared and args.model not in DENSE:
        chosen["broken-indexer"] = BROKEN_INDEXER
    if args.model in DSA:
        chosen["exact"] = EXACT
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(start(args, name, **shape, **arm))
            for name, arm in chosen.items()
        }
        if args.control:  # It shows how far two stock kernels differ, and decides nothing.
            control = start(args, args.control, **shape, **control_arm(args))
            servers[args.control] = stack.enter_context(control)
        runs = on_each(partial(decode, context=context), servers)
        log = servers["wavefill"].reports()
        should_share = shared and args.model in DENSE
        share_saved = servers["wavefill"].share_saved() if should_share else None

    arms = judge(runs, "stock")
    record = {"flags": servers["wavefill"].flags, "arms": arms}
    if "exact" in runs:
        arms = record["from_exact"] = judge(runs, "exact")
    record["log"] = log
    if should_share:
        record["share_of_reads_saved"] = share_saved
        print(f"shared prefixes saved {share_saved:.0%} of the key reads")
    if args.speculate:
        answers = runs["wavefill"][LARGE]
        record["verify_steps"] = statistics.fmean(a["spec_verify_ct"] for a in answers)
    args.save.write_text(json.dumps(provenance(args) | record, indent=1) + "\n")
    unnoticed = any(arm["agrees"] for name, arm in arms.items() if name.startswith("broken"))
    return 0 if arms["wavefill"]["agrees"] and not unnoticed and share_saved != 0 else 1


if __name__ == "__main__":
    sys.exit(main())
