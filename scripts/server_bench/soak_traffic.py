"""The soak's requests, from a seed. They come in waves, each of which presses on something else."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flags import V4_PAGE
from server import prompts

GRAPHS = (1, 2, 4, 8, 16, 32, 64)
MAX_RUNNING = 144
PREFILL_CHUNK = 2_048
# SGLang ends a request this far short of its context limit, and refuses a prompt within six of it.
UNREACHABLE, PROMPT_MARGIN = 2, 8
ABORTED_SHARE = 0.2
# The span of a wave's arrivals, and the unit of the waits before aborts.
SPREAD_S = 0.5


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int
    delay_s: float
    abort_after_s: float | None = None


@dataclass(frozen=True)
class Wave:
    requests: list[Request]
    stragglers: int
    """The next wave starts when no more requests than this are unanswered."""


def pool_tokens(limit: int) -> int:
    """Return the KV pool's tokens for each running request.

    The pool then holds a few requests of the limit's length.
    """
    return max(2, limit // (64 * V4_PAGE)) * V4_PAGE


def warm_up_batches(limit: int) -> Iterator[list[list[int]]]:
    """Yield batches that need the engine's largest buffers, then each of its prefill kernels."""
    (stem,) = prompts(1, limit - V4_PAGE)
    tails = prompts(2 * PREFILL_CHUNK // V4_PAGE, V4_PAGE - PROMPT_MARGIN, seed=1)
    yield [stem + tails[0]]
    # Its workspace grows with a prefill's requests times the longest, and never shrinks.
    yield [stem + tail for tail in tails]
    yield prompts(MAX_RUNNING, 3)
    for size in (*range(PREFILL_CHUNK, 0, -64), 48, 32, 16, 2):
        yield prompts(1, size, seed=size)
        yield prompts(1, size - 1, seed=size - 1)  # Triton specialises on multiples of 16.


class Traffic:
    def __init__(self, seed: int, limit: int) -> None:
        self._random, self._limit = random.Random(seed), limit
        self.patterns = [self._trickle, self._crowd, self._documents, self._squeeze]

    def waves(self) -> Iterator[Wave]:
        """Yield waves without end, in rounds that hold each pattern once."""
        while True:
            for pattern in self._random.sample(self.patterns, len(self.patterns)):
                yield Wave(pattern(), stragglers=self._random.randrange(4))

    def _trickle(self) -> list[Request]:
        """Return a small batch, with answers long enough to cross the window and a page."""
        count = self._between(2, GRAPHS[-1])
        some = [self._request(self._between(1, 3_000), self._between(1, 600)) for _ in range(count)]
        return [*self._with_aborts(some), self._request(1, 300), self._request(1, 1)]

    def _crowd(self) -> list[Request]:
        """Return short prompts, so that more can run at once than the largest graph holds."""
        return self._with_aborts(
            [
                self._request(self._between(1, 1_000), self._between(64, 256))
                for _ in range(MAX_RUNNING + MAX_RUNNING // 4)
            ]
        )

    def _documents(self) -> list[Request]:
        """Return prompts of every length. Some share a stem, and one meets the limit."""
        longest = self._limit - PROMPT_MARGIN
        stem = self._tokens(self._between(2 * V4_PAGE, longest - V4_PAGE))
        some = [
            self._request(self._between(1, V4_PAGE), self._between(1, 200), stem) for _ in range(8)
        ]
        some += [
            self._request(self._random.randint(1, longest), self._between(1, 200)) for _ in range(3)
        ]
        return [*self._with_aborts(some), self._request(longest + 1 - self._between(1, 100), 200)]

    def _squeeze(self) -> list[Request]:
        """Return more requests than the pool holds.

        All need another page in the same step, so some must be retracted.
        """
        length = 4 * pool_tokens(self._limit) - 8
        return self._with_aborts(
            [self._request(length, self._between(16, 64)) for _ in range(MAX_RUNNING)]
        )

    def _request(self, length: int, new_tokens: int, stem: Sequence[int] = ()) -> Request:
        prompt = [*stem, *self._tokens(length)]
        new_tokens = min(new_tokens, self._limit - len(prompt))
        return Request(prompt, new_tokens, self._random.uniform(0, SPREAD_S))

    def _with_aborts(self, requests: list[Request]) -> list[Request]:
        """Mark some requests for aborts that catch them in the queue, in prefill and in decode."""
        return [
            replace(request, abort_after_s=SPREAD_S * self._between(5, 800) / 100)
            if self._random.random() < ABORTED_SHARE
            else request
            for request in requests
        ]

    def _tokens(self, count: int) -> list[int]:
        return prompts(1, count, seed=self._random.getrandbits(64))[0]

    def _between(self, least: int, most: int) -> int:
        """Draw a log-uniform integer, so that short lengths are as common as long ones."""
        return round(least * (most / least) ** self._random.random())
