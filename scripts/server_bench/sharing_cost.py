"""What the search for shared prefixes adds to a decode step in which nothing is shared."""

from functools import partial

from options import parse_options
from server import Server
from step_times import time_steps

BATCHES, CONTEXT, NEW_TOKENS = (1, 2, 8, 32, 128, 512), 256, 24
MARK = "sharing times"


def main() -> None:
    args = parse_options(__doc__, timed=True)
    batches, args.context = args.batches or BATCHES, args.context or CONTEXT
    # SGLang may hold back the last request that its limit would admit.
    shape = {"batches": [max(batches) + 8], "graphs": batches, "layers": args.layers}
    shape["tokens"] = args.context + NEW_TOKENS
    server = partial(Server, args, "wavefill", ours=True, shim="seed sharing", **shape)
    for row in time_steps(args, server, batches, NEW_TOKENS, MARK):
        print(f"batch {row['batch']}: {row['off']} to {row['on']} µs, {row['cost']:+.2%}")


if __name__ == "__main__":
    main()
