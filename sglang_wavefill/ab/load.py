"""The load generator: a closed loop of slots, each of which has one request in flight."""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from operator import truediv
from typing import TypeVar

from sglang_wavefill.deploy.client import Client, Reply
from sglang_wavefill.engines.common.http import Prompt, RequestFailed
from sglang_wavefill.errors import Failed

from .results import Point

ATTEMPTS, RETRY_AFTER_S = 3, 1
Result = TypeVar("Result")


async def measure(
    client: Client, prompts: Sequence[Prompt], slots: int, tokens: int,
    describe_error: Callable[[Failed], str],
) -> Point:  # fmt: skip
    """Stream `tokens` tokens for each prompt, `slots` at a time, and return the speed.

    A pass in which every request fails is made again, and its failures still count.
    """
    errors: list[str] = []

    async def send(prompt: Prompt) -> Reply | None:
        try:
            return await client.stream(prompt, tokens)
        except RequestFailed as error:
            errors.append(describe_error(error))
            return None

    for _ in range(ATTEMPTS):
        started, cpu_started = time.perf_counter(), time.thread_time()
        if replies := list(filter(None, await run_concurrently(send, prompts, slots))):
            break
        await asyncio.sleep(RETRY_AFTER_S)
    else:
        raise Failed(f"every request failed at concurrency {slots}: {errors[0]}")
    seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started

    latencies = [reply.arrivals[-1][0] - reply.sent for reply in replies]
    generated = [reply.usage["completion_tokens"] for reply in replies]
    gaps = sorted(gap for reply in replies for gap in token_gaps(reply.arrivals)) or [0.0]
    prompt_tokens, cached_tokens = (
        sum(reply.usage.get(key) or 0 for reply in replies)
        for key in ("prompt_tokens", "cached_tokens")
    )
    reports_cached = any("cached_tokens" in reply.usage for reply in replies)
    return Point(
        concurrency=slots,
        tokens_per_s=sum(generated) / seconds,
        request_tokens_per_s=statistics.median(map(truediv, generated, latencies)),
        latency_p50_s=statistics.median(latencies),
        itl_p50_ms=1e3 * statistics.median(gaps),
        itl_p99_ms=1e3 * gaps[math.ceil(0.99 * len(gaps)) - 1],
        requests=len(replies) + len(errors),
        errors=len(errors),
        first_error=next(iter(errors), None),
        cached_share=cached_tokens / max(prompt_tokens, 1) if reports_cached else None,
        client_busy=cpu_seconds / seconds,
    )


async def run_concurrently(
    send: Callable[[Prompt], Awaitable[Result]], prompts: Sequence[Prompt], slots: int
) -> list[Result]:
    """Send each prompt, at most `slots` at a time, and return the results in the prompts' order.

    An exception cancels the rest.
    """
    free = asyncio.Semaphore(slots)

    async def in_turn(prompt: Prompt) -> Result:
        async with free:
            return await send(prompt)

    tasks = [asyncio.create_task(in_turn(prompt)) for prompt in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def token_gaps(arrivals: Sequence[tuple[float, int]]) -> list[float]:
    """Return the seconds before each token, after the first event. An event may bring several.

    >>> token_gaps([(1.0, 1), (1.5, 2), (2.0, 2), (3.5, 4)])
    [0.5, 1.0, 1.0]
    """
    firsts = {tokens: at for at, tokens in reversed(arrivals)}
    return [
        (firsts[after] - firsts[before]) / (after - before)
        for before, after in pairwise(sorted(firsts))
        for _ in range(after - before)
    ]
