"""`wavefill check --expect-stock --url`: confirms that a running server has been rolled back."""

import argparse
import asyncio
import json

from sglang_wavefill.engines.common.http import ServerInfo
from sglang_wavefill.errors import Failed

from .check_live import TIMEOUT_S
from .client import Client, open_session


def check_stock(args: argparse.Namespace) -> None:
    """Raise `Failed` if any rank has loaded wavefill, even one that has fallen back to stock."""

    async def ask() -> ServerInfo:
        async with open_session(TIMEOUT_S) as session:
            return await Client(session, args.url).server_info()

    info = asyncio.run(ask())
    problem = f"{args.url} still selects wavefill" if info.ranks else None
    record = {"format_version": 1, "ok": not problem, "problem": problem, "engine": info.engine}
    if args.json or not problem:
        print(json.dumps(record, indent=2) if args.json else f"{args.url} is a stock server.")
    if problem:
        raise Failed(problem)
