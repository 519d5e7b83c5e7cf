"""Decode tokens/s of stock and wavefill servers, taking turns on one GPU."""

import json
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from server import Server, parse_options, prompts, provenance

BATCHES = (48, 64, 80, 96, 128, 136)
LAYERS, CONTEXT, NEW_TOKENS = 43, 2_048, 160
TURNS = ("dsv4", "wavefill", "wavefill", "dsv4")
DECODE_LINE = re.compile(r"#running-req: (\d+).*graph: True.*\(token/s\): ([\d.]+)")


def rates(server: Server, inputs: list[list[int]]) -> list[float]:
    """The scheduler's own figures while the batch is full. The first spans the prefill."""
    earlier = len(server.lines("Decode batch"))
    server.generate(inputs, NEW_TOKENS)
    found = filter(None, map(DECODE_LINE.search, server.lines("Decode batch")[earlier:]))
    return [float(match[2]) for match in found if int(match[1]) == len(inputs)][1:]


def main() -> None:
    args = parse_options(__doc__)
    inputs = prompts(max(BATCHES), CONTEXT)

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = {
            backend: stack.enter_context(
                Server(
                    args.work / backend, backend=backend, heads=args.heads, layers=LAYERS,
                    batches=BATCHES, tokens=CONTEXT + NEW_TOKENS, context_limit=args.context_limit,
                )
            )
            for backend in set(TURNS)
        }  # fmt: skip
        list(pool.map(Server.wait_until_ready, servers.values()))
        # Prefill once, untimed. The timed requests then hit the prefix cache.
        list(pool.map(lambda server: server.generate(inputs, 2), servers.values()))
        rows = []
        for batch in BATCHES:
            samples: dict[str, list[float]] = {backend: [] for backend in TURNS}
            for backend in TURNS:
                samples[backend] += rates(servers[backend], inputs[:batch])
            stock, ours = (statistics.median(values) for values in samples.values())
            print(f"batch {batch}: stock {stock:.0f}, wavefill {ours:.0f}, {ours / stock:.3f}x")
            rows.append({"batch": batch, "ratio": ours / stock, "tokens_per_second": samples})

    print(f"geometric mean {statistics.geometric_mean(row['ratio'] for row in rows):.3f}x")
    ours_server = servers["wavefill"]
    record = {"heads": args.heads, "flags": ours_server.flags, "rows": rows}
    record["log"] = ours_server.lines("wavefill active") + ours_server.lines("wavefill plan")
    args.save.write_text(json.dumps(provenance() | record) + "\n")


if __name__ == "__main__":
    main()
