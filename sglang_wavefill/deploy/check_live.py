"""`wavefill check --url`: asks a running server whether it decodes with wavefill."""

import argparse
import asyncio
import json

from sglang_wavefill.engines.common.http import ServerInfo
from sglang_wavefill.engines.registry import ENGINES
from sglang_wavefill.errors import Failed

from .client import Client, open_session
from .status_text import describe_ranks

TIMEOUT_S = 30


def check_live(args: argparse.Namespace) -> None:
    """Print each rank's status, and raise `Failed` unless all use one wavefill, set alike."""
    info = asyncio.run(_ask(args.url))
    ranks = info.ranks
    problem = info.problem
    if ranks and all(rank.state == "idle" for rank in ranks):
        # A router may answer for its first prefill server, whatever the decode servers run.
        problem = None if args.allow_idle else f"{problem}. Give the decode server's own URL"
    if args.allow_idle and ranks and all(rank.state == "active" for rank in ranks):
        problem = None  # A start has worked even if the race left every layer to stock.
    failure = problem and f"is not using wavefill: {problem}"
    if not problem and (problem := info.mismatch):
        failure = f"has ranks that differ: {problem}"
    if args.json:
        releases = dict.fromkeys(ENGINES) | {info.engine: info.version}
        record = {
            "format_version": 1, "ok": not problem, "active": not info.problem, "problem": problem,
            "engine": info.engine, **releases, "model": info.model_path,
            "ranks": [rank.model_dump(mode="json") for rank in ranks],
        }  # fmt: skip
        print(json.dumps(record, indent=2))
    else:
        print(f"{args.url}: {info.model_path}, {ENGINES[info.engine].title} {info.version}")
        for line in describe_ranks(ranks):
            print(line)
        if not info.problem:
            print(f"wavefill is active on all {len(ranks)} rank(s).")
    if failure:
        raise Failed(f"{args.url} {failure}")


async def _ask(url: str) -> ServerInfo:
    async with open_session(TIMEOUT_S) as session:
        return await Client(session, url).server_info()
