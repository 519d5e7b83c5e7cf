"""What the search for shared prefixes adds to a decode step in which nothing is shared."""

import json

from options import parse_options
from processes import sharing_gpu
from server import Server, prompts, provenance

BATCHES, CONTEXT, NEW_TOKENS = (1, 2, 8, 32, 128, 512), 256, 24
MARK = "sharing times"


def main() -> None:
    args = parse_options(__doc__, timed=True)
    batches, args.context = args.batches or BATCHES, args.context or CONTEXT
    # SGLang may hold back the last request that its limit would admit.
    shape = {"batches": [max(batches) + 8], "graphs": batches, "layers": args.layers}
    shape["tokens"] = args.context + NEW_TOKENS
    with (
        sharing_gpu(args.turns) as wait_for_gpu,
        Server(args, "wavefill", ours=True, shim="seed sharing", **shape) as server,
    ):
        server.wait_until_ready()
        wait_for_gpu()
        for batch in batches:
            server.decode_together(prompts(batch, args.context), NEW_TOKENS)
        rows = [json.loads(line.removeprefix(MARK)) for line in server.lines(MARK)]

    record = provenance(args) | {"flags": server.flags, "rows": rows}
    args.save.write_text(json.dumps(record) + "\n")
    for row in rows:
        print(f"batch {row['batch']}: {row['off']} to {row['on']} µs, {row['cost']:+.2%}")


if __name__ == "__main__":
    main()
