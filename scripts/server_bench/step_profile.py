"""Where a decode step's time goes, by SGLang's own profiler."""

import gzip
import json
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server import Server

STEPS, NEW_TOKENS = 12, 160
LONGEST_NAME = 100


def profile_step(server: Server, inputs: list[list[int]]) -> dict[str, Any]:
    folder = server.log.parent / f"profile-{len(inputs)}-{time.time_ns()}"
    full = f"Decode batch, #running-req: {len(inputs)},"
    earlier = len(server.lines(full))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.generate, inputs, NEW_TOKENS)
        while len(server.lines(full)) == earlier and not running.done():
            time.sleep(0.02)
        options = {"num_steps": STEPS, "activities": ["GPU"], "with_stack": False}
        server.post("start_profile", {"output_dir": str(folder.resolve()), **options})
        running.result()
    (trace,) = folder.glob("*.trace.json.gz")
    return summarise_trace(trace)


def summarise_trace(trace: Path) -> dict[str, Any]:
    """Return the microseconds of one graph replay, and of its kernels.

    Kernels overlap, so their times add up to more.
    """
    launches = defaultdict(list)
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        if event.get("cat") == "kernel":
            launches[event["args"]["correlation"]].append(event)
    in_graph = max(map(len, launches.values()))
    replays = [kernels for kernels in launches.values() if len(kernels) == in_graph]
    by_name: Counter[str] = Counter()
    for kernel in (kernel for replay in replays for kernel in replay):
        by_name[kernel["name"][:LONGEST_NAME]] += kernel["dur"] / len(replays)
    spans = (max(k["ts"] + k["dur"] for k in r) - min(k["ts"] for k in r) for r in replays)
    return {
        "step_us": round(statistics.median(spans), 1),
        "kernel_us": {name: round(us, 1) for name, us in by_name.most_common()},
    }
