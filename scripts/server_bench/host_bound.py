"""Tokens/s of a server whose steps are bound by the host, with wavefill over without.

    host_bound.py --concurrency 8 32 --work work --save demo.json -- SERVE COMMAND

Such a server is as fast as its host, whose speed can drift by a tenth within seconds. So two starts
of each arm serve the same load, and take turns of a tenth of a second while the others are stopped.
Drift then reaches all alike, and the two starts of an arm show how much starts differ.
"""

import argparse
import asyncio
import json
import math
import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from aiohttp import ClientSession
from processes import exit_on_sigterm, kill_group, sharing_gpu, start_group
from scipy import stats
from server import free_port, prompts

from sglang_wavefill.ab.arms import parse_arm
from sglang_wavefill.deploy.client import Client, open_session
from sglang_wavefill.engines.common.http import RequestFailed, ServerInfo

ARMS = ("stock", "wavefill", "stock", "wavefill")
TURN_S = 0.1
# Each block of turns gives one sample. It spans several requests, so that their prefills even out.
BLOCKS = 6
WARM_UP_WAVES = 3


@dataclass
class Start:
    """One start of the server, and what it has streamed."""

    arm: str
    process: subprocess.Popen[bytes]
    log: Path
    client: Client
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """The time of each streamed event, and its count of new tokens."""

    def signal(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    async def wave(self, inputs: Sequence[list[int]], tokens: int) -> None:
        for reply in await asyncio.gather(*(self.client.stream(each, tokens) for each in inputs)):
            events = pairwise([(0.0, 0), *reply.arrivals])
            self.arrivals += [(at, total - before) for (_, before), (at, total) in events]

    async def prove_arm(self) -> ServerInfo:
        info = await self.client.server_info()
        parse_arm(self.arm).check_server(info, decoded=True)
        return info

    def tokens_between(self, began: float, ended: float) -> int:
        return sum(tokens for at, tokens in self.arrivals if began <= at < ended)

    def host_times(self) -> dict[str, float]:
        """Return each call's median time in microseconds, as the `host` shim printed it."""
        times: dict[str, list[int]] = {}
        for line in self.log.read_text(errors="replace").splitlines():
            if "host: " in line and line.endswith(" us"):
                name, microseconds, _ = line.split()[-3:]
                times.setdefault(name, []).append(int(microseconds))
        return {name: statistics.median(each) for name, each in times.items()}


@contextmanager
def started(arm: str, command: list[str], log: Path, session: ClientSession) -> Iterator[Start]:
    port = free_port()
    command = [*command, "--port", str(port)]
    command += ["--attention-backend", "wavefill"] if arm == "wavefill" else []
    log.write_text("")
    process = start_group(command, log)
    try:
        yield Start(arm, process, log, Client(session, f"http://127.0.0.1:{port}"))
    finally:
        kill_group(process)


async def warm_up(start: Start, inputs: list[list[int]], args: argparse.Namespace) -> None:
    """Wait for the server, fill its prefix cache, and compile what each concurrency needs."""
    while True:
        with suppress(RequestFailed):
            await start.client.server_info()
            break
        if start.process.poll() is not None:
            raise RuntimeError(f"the server did not start: see {start.log}")
        await asyncio.sleep(0.5)
    for level in args.concurrency * WARM_UP_WAVES:
        await start.wave(inputs[:level], args.tokens // 4)
    await start.prove_arm()


async def take_turns(
    starts: Sequence[Start], inputs: list[list[int]], tokens: int, seconds: float
) -> list[list[float]]:
    """Run the servers in turns, and return each block's tokens/s for each start.

    All must be stopped on entry, and are left so.
    """
    shuffle, timing = random.Random(0).sample, True

    async def keep_busy(start: Start) -> None:
        while timing:
            await start.wave(inputs, tokens)

    async def run_block(cycles: int) -> tuple[float, float, list[float]]:
        began, running = time.perf_counter(), [0.0] * len(starts)
        for _ in range(cycles):
            for index in shuffle(range(len(starts)), len(starts)):
                starts[index].signal(signal.SIGCONT)
                woken = time.perf_counter()
                await asyncio.sleep(TURN_S)
                starts[index].signal(signal.SIGSTOP)
                running[index] += time.perf_counter() - woken
        return began, time.perf_counter(), running

    loads = asyncio.gather(*map(keep_busy, starts))
    await run_block(2)  # This block is not timed, because the first requests are still arriving.
    cycles = math.ceil(seconds / (BLOCKS * len(starts) * TURN_S))
    blocks = [await run_block(cycles) for _ in range(BLOCKS)]
    timing = False
    while not loads.done():
        await run_block(1)
    await loads
    return [
        [start.tokens_between(began, ended) / s for start, s in zip(starts, running, strict=True)]
        for began, ended, running in blocks
    ]


def ratio(blocks: Sequence[Sequence[float]], over: slice, under: slice) -> dict[str, float]:
    """Return some starts' tokens/s over others', with Student's 95% interval over the blocks."""
    mean = statistics.geometric_mean
    logs = [math.log(mean(block[over]) / mean(block[under])) for block in blocks]
    centre, reach = statistics.fmean(logs), stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    ends = {"ratio": centre, "low": centre - reach, "high": centre + reach}
    return {name: round(math.exp(end), 4) for name, end in ends.items()}


def summarise(rates: dict[int, list[list[float]]]) -> dict[str, Any]:
    """Return the ratios between arms, averaged over the concurrencies.

    `rates` are tokens/s by concurrency, block and start.
    """
    blocks = [
        [*map(statistics.geometric_mean, zip(*levels, strict=True))]
        for levels in zip(*rates.values(), strict=True)
    ]
    ours, stock = slice(1, None, 2), slice(0, None, 2)
    return {
        "wavefill_over_stock": ratio(blocks, ours, stock),
        "stock_over_stock": ratio(blocks, slice(2, 3), slice(0, 1)),
        "wavefill_over_wavefill": ratio(blocks, slice(3, 4), slice(1, 2)),
        "by_concurrency": {level: ratio(each, ours, stock) for level, each in rates.items()},
    }


async def compare(args: argparse.Namespace) -> dict[str, Any]:
    inputs = prompts(max(args.concurrency), args.prompt_tokens)
    async with open_session(args.timeout) as session:
        with sharing_gpu(args.turns) as wait_for_gpu, ExitStack() as stack:
            starts = [
                stack.enter_context(started(arm, args.command, args.work / f"{i}.log", session))
                for i, arm in enumerate(ARMS)
            ]
            warm_ups = asyncio.gather(*(warm_up(start, inputs, args) for start in starts))
            await asyncio.wait_for(warm_ups, args.timeout)
            for start in starts:
                start.signal(signal.SIGSTOP)
            wait_for_gpu()
            seconds = args.seconds / len(args.concurrency)
            rates = {
                level: await take_turns(starts, inputs[:level], args.tokens, seconds)
                for level in args.concurrency
            }
            for start in starts:
                start.signal(signal.SIGCONT)
                info = await start.prove_arm()
    return {
        "gpu": info.ranks[0].gpu,
        "versions": {info.engine: info.version},
        **summarise(rates),
        "starts": [{"arm": start.arm, "host_us": start.host_times()} for start in starts],
        "tokens_per_second": rates,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--concurrency", type=int, nargs="+", required=True)
    add("--prompt-tokens", type=int, default=2_048)
    add("--tokens", type=int, default=128, help="new ones in each request")
    add("--seconds", type=float, default=60, help="of timing, in all")
    add("--timeout", type=int, default=900, help="seconds for a start, and for each request")
    add("--turns", type=Path, help="a lock file, for runs that share the GPU")
    add("--work", type=Path, required=True, help="a folder for logs")
    add("--save", type=Path, required=True)
    add("command", nargs="+", help="stock's, with no port or backend, sized so that four fit")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    exit_on_sigterm()

    record = asyncio.run(compare(args))
    load = {name: getattr(args, name) for name in ("command", "prompt_tokens", "tokens", "seconds")}
    args.save.write_text(json.dumps({"format_version": 1, **load, **record}) + "\n")
    for name in ("wavefill_over_stock", "stock_over_stock", "wavefill_over_wavefill", "starts"):
        print(name, record[name])


if __name__ == "__main__":
    main()
