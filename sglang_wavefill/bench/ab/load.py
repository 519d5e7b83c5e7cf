"""A closed loop: each slot sends its next request as soon as its last is answered."""

import asyncio
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from operator import truediv
from typing import TypeVar

from ...errors import Failed
from ...serving.client import Client, Prompt, Reply, RequestFailed
from .results import Point

ATTEMPTS, RETRY_AFTER_S = 3, 1
Answer = TypeVar("Answer")


async def in_slots(
    send: Callable[[Prompt], Awaitable[Answer]], prompts: Sequence[Prompt], slots: int
) -> list[Answer]:
    """The answers, in the prompts' order. An exception cancels the rest."""
    free = asyncio.Semaphore(slots)

    async def in_turn(prompt: Prompt) -> Answer:
        async with free:
            return await send(prompt)

    tasks = [asyncio.create_task(in_turn(prompt)) for prompt in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def measure(
    client: Client, prompts: Sequence[Prompt], slots: int, tokens: int,
    describe: Callable[[Failed], str],
) -> Point:  # fmt: skip
    """A pass in which every request fails is made again, and its failures still count."""
    errors: list[str] = []

    async def send(prompt: Prompt) -> Reply | None:
        try:
            return await client.stream(prompt, tokens)
        except RequestFailed as error:
            errors.append(describe(error))
            return None

    for _ in range(ATTEMPTS):
        started, computed = time.perf_counter(), time.thread_time()
        if replies := list(filter(None, await in_slots(send, prompts, slots))):
            break
        await asyncio.sleep(RETRY_AFTER_S)
    else:
        raise Failed(f"every request failed at concurrency {slots}: {errors[0]}")
    seconds, computing = time.perf_counter() - started, time.thread_time() - computed

    latencies = [reply.arrivals[-1][0] - reply.sent for reply in replies]
    generated = [reply.meta["completion_tokens"] for reply in replies]
    gaps = sorted(gap for reply in replies for gap in token_gaps(reply.arrivals)) or [0.0]
    prompt_tokens, cached_tokens = (
        sum(reply.meta.get(key) or 0 for reply in replies)
        for key in ("prompt_tokens", "cached_tokens")
    )
    tells_cached = any("cached_tokens" in reply.meta for reply in replies)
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
        cached_share=cached_tokens / max(prompt_tokens, 1) if tells_cached else None,
        client_busy=computing / seconds,
    )


def token_gaps(arrivals: Sequence[tuple[float, int]]) -> list[float]:
    """The seconds before each token but the first event's. An event may bring several.

    >>> token_gaps([(1.0, 1), (1.5, 2), (2.0, 2), (3.5, 4)])
    [0.5, 1.0, 1.0]
    """
    firsts = {tokens: at for at, tokens in reversed(arrivals)}
    return [
        (firsts[after] - firsts[before]) / (after - before)
        for before, after in pairwise(sorted(firsts))
        for _ in range(after - before)
    ]
