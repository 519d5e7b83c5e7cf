"""Decode tokens/s of stock and wavefill servers, taking turns on one GPU."""

import json
import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from operator import methodcaller
from typing import Any

from models import DENSE
from options import parse_options
from processes import sharing_gpu
from server import Server, on_each, prompts, provenance
from step_profile import profile_step
from vllm_server import VllmServer

from sglang_wavefill.bench.dense.mixes import Mix

V4_BATCHES, DENSE_BATCHES = (48, 64, 80, 96, 112, 128, 136, 144), (1, 8, 32, 64)
CONTEXT, SHORT = 2_048, 64


def uneven_lengths(count: int, longest: int) -> list[int]:
    """Return one long length and then log-normal ones, with the same total as the even set."""
    draws = [random.Random(seed).lognormvariate(0, 1) for seed in range(count - 1)]
    share = (count * CONTEXT - longest) / sum(draws)
    return [longest, *(min(int(draw * share), longest) for draw in draws)]


def of_lengths(lengths: Sequence[int]) -> list[list[int]]:
    return [p[:n] for p, n in zip(prompts(len(lengths), max(lengths)), lengths, strict=True)]


def of_mix(mix: Mix) -> list[list[int]]:
    """Return a mix's prompts, which begin with their groups' prefixes."""
    lengths, prefixes = mix.lengths(), prompts(mix.groups, mix.shared, seed=1)
    own = of_lengths([length - mix.shared for length in lengths])
    return [prefixes[r * mix.groups // len(own)] + tokens for r, tokens in enumerate(own)]


def distinct_tokens(mix: Mix, new_tokens: int) -> int:
    return mix.groups * mix.shared + sum(n - mix.shared + new_tokens for n in mix.lengths())


def compare(
    servers: dict[str, Server], new_tokens: int, name: str, inputs: list[list[int]],
    batches: Sequence[int],
) -> Iterator[dict[str, Any]]:  # fmt: skip
    # These runs are not timed. The first prefills each shared prefix once, and the timed requests
    # then hit the prefix cache.
    one_of_each = [*{tuple(each[:SHORT]): each for each in inputs}.values()]
    for untimed in [one_of_each] * (len(one_of_each) < len(inputs)) + [inputs]:
        on_each(methodcaller("generate", untimed, 2), servers)
    for batch in batches:
        samples: dict[str, list[float]] = {arm: [] for arm in servers}
        for arm in (*servers, *reversed(servers)):  # A B B A, so that drift cancels.
            samples[arm] += servers[arm].rates(inputs[:batch], new_tokens)
        stock, ours = (statistics.median(values) for values in samples.values())
        print(f"{name}, batch {batch}: {stock:.0f} to {ours:.0f} tokens/s, {ours / stock:.3f}x")
        yield {"prompts": name, "batch": batch, "ratio": ours / stock, "tokens_per_second": samples}


def around_falls(rows: list[dict[str, Any]]) -> list[int]:
    """Return the batches on each side of any fall in our arm's tokens/s."""
    ours = {row["batch"]: statistics.median(row["tokens_per_second"]["wavefill"]) for row in rows}
    return sorted({batch for a, b in pairwise(ours) if ours[b] < ours[a] for batch in (a, b)})


def accept_length(server: Server) -> float:
    """Return the mean tokens per verify step. Rates compare only if the arms agree on it."""
    lines = server.lines("accept len: ")
    return statistics.fmean(float(line.split()[2].rstrip(",")) for line in lines)


def main() -> None:
    args = parse_options(__doc__, timed=True, vllm=True)
    start = VllmServer if args.engine == "vllm" else Server
    batches = args.batches or (DENSE_BATCHES if args.model else V4_BATCHES)
    context = args.context or CONTEXT
    tokens = context + args.new_tokens
    sets = {"even": (of_lengths([context] * max(batches)), batches)}
    if args.mix:
        sets = {mix.name: (of_mix(mix), [len(mix.lengths())]) for mix in args.mix}
        batches = sorted({len(inputs) for inputs, _ in sets.values()})
        tokens = max(distinct_tokens(mix, args.new_tokens) for mix in args.mix) // max(batches)
    elif args.model in DENSE and not (args.context or args.batches):
        uneven = uneven_lengths(max(batches), args.context_limit // 2)
        sets["uneven"] = of_lengths(uneven), batches[1:]
        sets["short"] = of_lengths([SHORT] * max(batches)), (batches[0], batches[-1])

    stock = "stock" if args.model else "dsv4"  # A key of the saved file.
    baseline: tuple[str, dict[str, Any]] = stock, {"ours": False}
    if args.against:
        baseline = args.against, {"ours": True, "variables": dict([args.against.split("=", 1)])}
    shape = {"batches": batches, "tokens": tokens, "layers": args.layers}
    # With SGLang's own dummy weights, every key ties in the top-k and drafts are all alike.
    seeded = args.context or args.mix or args.speculate or args.skip_prefill
    shape["shim"] = "seed" if seeded else ""
    with sharing_gpu(args.turns) as wait_for_gpu, ExitStack() as stack:
        servers = {
            arm: stack.enter_context(start(args, arm, **options, **shape))
            for arm, options in (baseline, ("wavefill", {"ours": True}))
        }
        on_each(lambda server: server.wait_until_ready(), servers)
        wait_for_gpu()
        runs = (compare(servers, args.new_tokens, name, *each) for name, each in sets.items())
        rows = [row for run in runs for row in run]
        print(f"geometric mean {statistics.geometric_mean(row['ratio'] for row in rows):.3f}x")

        ours = servers["wavefill"]
        record = provenance(args) | {"flags": ours.flags, "rows": rows}
        record["log"] = ours.reports()
        if args.speculate:
            record["accept_length"] = {arm: accept_length(each) for arm, each in servers.items()}
        args.save.write_text(json.dumps(record) + "\n")  # The profiler may yet fail.
        inputs = max((each for each, _ in sets.values()), key=len)
        if args.heads and args.engine == "sglang":
            record["profiles"] = {b: profile_step(ours, inputs[:b]) for b in around_falls(rows)}
        if args.profile:
            record["largest"] = {arm: profile_step(each, inputs) for arm, each in servers.items()}
        args.save.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
