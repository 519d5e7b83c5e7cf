"""What an A/B sends, and the closed loop of slots that sends it."""

import asyncio
import json
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice, pairwise
from operator import truediv
from pathlib import Path
from statistics import NormalDist
from typing import Any, TypeVar

from sglang_wavefill.deploy.client import Client, Prompt, Reply, RequestFailed
from sglang_wavefill.errors import BadInput, Failed

from .results import Point

TOKEN_IDS = range(100, 10_000)  # Ordinary tokens, in any vocabulary.
LONGEST_OVER_MEAN = 8
MAX_LINE_CHARACTERS = 16 << 20
TEXT_KEYS = ("prompt", "text")


def lengths_of(count: int, mean: int, uneven: bool) -> list[int]:
    """Uneven ones are log-normal quantiles in a fixed shuffle, so all arms get the same.

    >>> lengths = lengths_of(96, 2_048, uneven=True)
    >>> min(lengths), round(sum(lengths) / 96, -1), max(lengths)
    (97, 2050.0, 16324)
    """
    if not uneven:
        return [mean] * count
    draws = [math.exp(NormalDist().inv_cdf((i + 0.5) / count)) for i in range(count)]
    random.Random(0).shuffle(draws)
    scale = mean * count / sum(draws)
    return [max(1, min(round(draw * scale), LONGEST_OVER_MEAN * mean)) for draw in draws]


def random_prompts(lengths: list[int], seed: str) -> list[Prompt]:
    generator = random.Random(seed)
    return [generator.choices(TOKEN_IDS, k=length) for length in lengths]


def read_prompts(path: Path, most: int) -> list[Prompt]:
    """The first `most` of a JSONL file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1)
            filled = ((number, line) for number, line in lines if line.strip())
            prompts = [_parse(line, f"{path}, line {n}") for n, line in islice(filled, most)]
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    if not prompts:
        raise BadInput(f"{path} holds no prompts")
    return prompts


def _parse(line: str, where: str) -> Prompt:
    if len(line) >= MAX_LINE_CHARACTERS:
        raise BadInput(f"{where} is longer than {MAX_LINE_CHARACTERS} characters")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not JSON ({error}). Give one prompt on each line") from None
    if isinstance(value, dict):
        fields = _by_plain_key(value)
        found = (fields.get(key) for key in (*TEXT_KEYS, "input_ids"))
        value = next(filter(None, found), None) or _joined(fields.get("messages"))
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(type(id_) is int and id_ >= 0 for id_ in value):
        return value
    raise BadInput(f'{where} has no "prompt", "text", integer "input_ids" or text "messages"')


def _joined(messages: Any) -> str | None:
    """No chat template is applied. Its few tokens make no difference to the speed."""
    try:
        return "\n".join(_by_plain_key(message)["content"] for message in messages)
    except (AttributeError, KeyError, TypeError):
        return None


def _by_plain_key(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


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
