"""Runs a server whose shim times one step at each batch size, and saves what it reports."""

import argparse
import json
from collections.abc import Callable, Sequence
from typing import Any

from processes import sharing_gpu
from server import Server, prompts, provenance


def time_steps(
    args: argparse.Namespace, start: Callable[[], Server], batches: Sequence[int], steps: int,
    mark: str,
) -> list[dict[str, Any]]:  # fmt: skip
    """Decode each batch for `steps` steps, and return the JSON after each `mark` in the log."""
    with sharing_gpu(args.turns) as wait_for_gpu, start() as server:
        server.wait_until_ready()
        wait_for_gpu()
        for batch in batches:
            server.decode_together(prompts(batch, args.context), steps)
        rows = [json.loads(line.removeprefix(mark)) for line in server.lines(mark)]
    record = provenance(args) | {"flags": server.flags, "rows": rows}
    args.save.write_text(json.dumps(record) + "\n")
    return rows
