"""Sends the soak's waves, and counts what the server says became of each request."""

import asyncio
import math
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from soak_traffic import UNREACHABLE, Request, Wave

from sglang_wavefill.deploy.client import Client, open_session
from sglang_wavefill.engines.common.http import RequestFailed


@dataclass
class Tally:
    finished: int = 0
    aborted_while_decoding: int = 0
    aborted_sooner: int = 0
    one_token_prompts: int = 0
    """The count of one-token prompts that went on to decode."""
    reached_the_limit: int = 0
    cached_tokens: int = 0
    retracted_and_finished: int = 0
    logprobs: int = 0
    not_finite: int = 0
    errors: list[str] = field(default_factory=list)

    def add(self, request: Request, meta: dict[str, Any], limit: int) -> None:
        values = [value for value, *_ in meta.get("output_token_logprobs") or ()]
        self.logprobs += len(values)
        # SGLang's JSON writes NaN and the infinities as null.
        self.not_finite += sum(value is None or not math.isfinite(value) for value in values)

        ending, tokens = meta["finish_reason"], meta["completion_tokens"]
        due = min(request.new_tokens, limit - UNREACHABLE - len(request.prompt))
        # The server's own aborts, such as for want of memory, carry a status.
        asked_for = request.abort_after_s is not None and not ending.get("status_code")
        if ending["type"] == "abort" and asked_for:
            self.aborted_while_decoding += tokens > 1
            self.aborted_sooner += tokens <= 1
        elif ending["type"] != "length" or tokens != due or len(values) < tokens:
            self.errors.append(
                f"a prompt of {len(request.prompt)} got {tokens} of {due} tokens, "
                f"with {len(values)} log-probabilities: {ending}"
            )
        else:
            self.finished += 1
            self.one_token_prompts += meta["prompt_tokens"] == 1 and tokens > 1
            self.reached_the_limit += meta["prompt_tokens"] + tokens == limit - UNREACHABLE
            if meta["num_retractions"]:
                self.retracted_and_finished += 1
            else:  # A retracted request may find its own prompt.
                self.cached_tokens += meta["cached_tokens"]


class AbortingClient(Client):
    """A client that can abort a request and keep its answer.

    `Client.generate` takes an abort for a failure, and drops the answer.
    """

    async def answer(self, request: Request) -> dict[str, Any]:
        name = uuid.uuid4().hex  # Of one length, since an abort takes every id that it begins.
        answer = asyncio.create_task(self._generate(request, name))
        try:
            await asyncio.wait([answer], timeout=request.abort_after_s)
            if not answer.done():
                async with self._request("POST", "abort_request", json={"rid": name}):
                    pass
            return await answer
        finally:
            answer.cancel()

    async def _generate(self, request: Request, name: str) -> dict[str, Any]:
        sampling = {"max_new_tokens": request.new_tokens, "temperature": 0, "ignore_eos": True}
        body = {"rid": name, "input_ids": request.prompt, "sampling_params": sampling}
        async with self._request("POST", "generate", json=body | {"return_logprob": True}) as reply:
            return dict((await reply.json())["meta_info"])


@dataclass
class Load:
    url: str
    limit: int
    silence_s: float
    tally: Tally = field(default_factory=Tally)

    async def play(self, waves: Iterator[Wave], least: int, until: float = 0) -> None:
        """Send at least `least` waves, and more until `until`. Raises if the server is lost."""
        pending: set[asyncio.Task[None]] = set()
        async with open_session(self.silence_s) as session:
            client = AbortingClient(session, self.url)
            while least > 0 or time.monotonic() < until:
                wave, least = next(waves), least - 1
                pending |= {asyncio.create_task(self._send(client, r)) for r in wave.requests}
                pending = await _drain(pending, wave.stragglers)
            await _drain(pending, 0)

    async def _send(self, client: AbortingClient, request: Request) -> None:
        await asyncio.sleep(request.delay_s)
        try:
            self.tally.add(request, await client.answer(request), self.limit)
        except RequestFailed as error:
            if error.http_status is None:
                raise
            self.tally.errors.append(str(error))


async def _drain(pending: set[asyncio.Task[None]], most: int) -> set[asyncio.Task[None]]:
    while len(pending) > most:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if any(task.exception() for task in done):
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            await asyncio.gather(*done)
    return pending
