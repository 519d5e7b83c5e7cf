"""Runs the arms in turn: start, check, warm up, measure, compare answers, check again, stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any

from aiohttp import ClientSession

from sglang_wavefill.deploy.client import Client
from sglang_wavefill.deploy.secrets import redacted_value
from sglang_wavefill.engines.common.http import Prompt, RequestFailed, ServerInfo
from sglang_wavefill.errors import Failed

from . import logprobs
from .arms import Arm
from .load import ATTEMPTS, RETRY_AFTER_S, Result, measure, run_concurrently
from .prompts import random_prompts
from .results import Agreement, Results, Run
from .servers import Host

POLL_S, PROGRESS_EVERY_S, EXIT_WAIT_S = 0.25, 30, 3
WARM_UP_TOKENS = 8
# A server or router that is still starting refuses connections, or answers with another status.
FINAL_REFUSALS = (400, 401, 403, 404, 405, 413, 422)


@dataclass
class Experiment:
    """One A/B in progress. It calls `save` after each measurement, and `say` with its progress."""

    results: Results
    host: Host
    prompts: list[Prompt]
    start_timeout_s: float
    compare_answers: bool
    save: Callable[[], None]
    say: Callable[[str], None]
    describe_error: Callable[[Failed], str]
    """Returns a failure's message, without anything that is unsafe to share."""
    _warnings: list[str] = field(default_factory=list)
    _reference: list[logprobs.Answer] = field(default_factory=list)
    _activity: str = ""

    async def run(self, session: ClientSession) -> None:
        """Run every arm in every round, and fill in `results`.

        The order reverses in each round, so that a steady drift cancels.
        """
        arms, rounds = self.results.arms, self.results.rounds
        order = [(r + 1, arm) for r in range(rounds) for arm in (arms[::-1] if r % 2 else arms)]
        for number, (round_, arm) in enumerate(order, 1):
            self.say(f"[{number}/{len(order)}] round {round_}: {arm.name}")
            with self.host.serving(arm, round_) as urls:
                progress = asyncio.create_task(self._report_progress())
                try:
                    await self._run_arm(arm, round_, *(Client(session, url) for url in urls))
                except Failed as error:
                    cause = await self._exit_reason_within(EXIT_WAIT_S) or self.describe_error(
                        error
                    )
                    raise Failed(f"{arm.name}, round {round_}: {cause}") from None
                finally:
                    progress.cancel()

    async def _run_arm(self, arm: Arm, round_: int, load: Client, status: Client) -> None:
        """Measure one start of an arm. Requests go to `load`, and `status` is the decode server."""
        self._warnings = []
        work, ready_s = self.results.workload, await self._wait_until_ready(load, status)
        await self._check_server(arm, status, decoded=False)
        self.say(f"  ready after {ready_s:.0f} s")
        self._activity = "warming up"
        await self._warm_up(load)
        before = await self._check_server(arm, status)
        model = before.model_path and redacted_value("model", before.model_path)
        release: dict[str, Any] = {before.engine: before.version}
        run = Run(
            arm=arm.name, round=round_, ready_s=ready_s, model=model, ranks=len(before.ranks),
            status=next(iter(before.ranks), None), **release,
        )  # fmt: skip
        run.warnings = self._warnings
        # Data-parallel ranks divide the requests, so their batches are not the concurrencies.
        if len(before.replicas) == 1 and all(map(run.is_all_stock_at, work.concurrency)):
            raise Failed("every layer is routed to stock at these concurrencies; try ROUTE=ours")
        self.results.runs.append(run)
        for level in work.concurrency:
            self._activity = f"measuring concurrency {level}"
            prompts = self._prompts_for(level * work.requests_per_slot, f"{round_} {level}")
            point = await measure(load, prompts, level, work.new_tokens, self.describe_error)
            # A point counts only if no fallback came while it was measured.
            after = await self._check_server(arm, status)
            run.points.append(point)
            run.status = next(iter(after.ranks), None)
            self.save()
            errors = f", {point.errors} errors" if point.errors else ""
            self.say(f"  concurrency {level}: {point.tokens_per_s:,.0f} tokens/s{errors}")
        if load.url != status.url and after.shows_no_load_since(before):
            warning = f"{status.name} shows no sign of the load. Is it behind the router?"
            run.warnings.append(warning)
        if load.extra_fields:
            run.warnings.append("its KV transfer is fake, so it decodes from no real prompt.")
        elif self.compare_answers:
            agreement = await self._compare_answers(arm, load)
            await self._check_server(arm, status)
            run.agreement = agreement
        self.save()

    async def _compare_answers(self, arm: Arm, load: Client) -> Agreement | None:
        """Return how this run's log-probabilities under load agree with the reference's.

        The baseline's first run that can do so also gives the reference.
        """
        self._activity = "comparing answers"
        if not self._reference and arm is not self.results.arms[0]:
            return None
        slots = max(*self.results.workload.concurrency, logprobs.MIN_HEAVY_SLOTS)
        probes = list(islice(cycle(self.prompts), slots))

        def ask(prompt: Prompt) -> Awaitable[logprobs.Answer]:
            steps = partial(load.logprobs, prompt, logprobs.NEW_TOKENS, logprobs.TOP_TOKENS)
            return self._retrying(steps)

        try:
            reference = self._reference or await run_concurrently(ask, probes, logprobs.LIGHT_SLOTS)
            agreement = logprobs.agreement(reference, await run_concurrently(ask, probes, slots))
        except RequestFailed as error:
            self._warnings.append(
                f"its answers could not be compared: {self.describe_error(error)}"
            )
            return None
        if not self._reference:
            self._reference = reference
            agreement.broken_steps += logprobs.broken_steps(reference)
        return agreement

    async def _wait_until_ready(self, load: Client, status: Client) -> float:
        """Wait until a real generation comes back, through any router, and return the seconds."""
        started = time.monotonic()
        refusal = "no answer"

        async def ask() -> None:
            await load.configure_for(status)
            await load.generate(min(self.prompts, key=len), WARM_UP_TOKENS)

        async def keep_asking() -> None:
            nonlocal refusal
            while not self.host.exit_reason():
                try:
                    return await (ask() if self.host.restarts else self._retrying(ask))
                except RequestFailed as error:
                    if not self.host.restarts or error.http_status in FINAL_REFUSALS:
                        raise
                    refusal = self.describe_error(error)
                    self._activity = f"not ready: {refusal}"
                await asyncio.sleep(POLL_S)
            raise Failed("the server ended")

        self._activity = f"waiting for a generation from {load.name}"
        if not self.results.runs:
            self.say(f"  load goes to {load.name}, and the status comes from {status.name}")
        try:
            await asyncio.wait_for(keep_asking(), self.start_timeout_s)
        except asyncio.TimeoutError:
            raise Failed(f"not ready after {self.start_timeout_s:g} s: {refusal}") from None
        return time.monotonic() - started

    async def _report_progress(self) -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(PROGRESS_EVERY_S)
            self.say(f"  {time.monotonic() - started:.0f} s: {self._activity}")

    async def _warm_up(self, load: Client) -> None:
        """Send every prompt, then each concurrency, so that caches fill and kernels compile."""
        levels = self.results.workload.concurrency
        batches = [(self.prompts, max(levels))]
        batches += [(self._prompts_for(level, f"warm-up {level}"), level) for level in levels]
        for prompts, slots in batches:
            await measure(load, prompts, slots, WARM_UP_TOKENS, self.describe_error)

    def _prompts_for(self, count: int, occasion: str) -> list[Prompt]:
        """Return `count` prompts. Fresh ones differ for each `occasion`."""
        prompts = list(islice(cycle(self.prompts), count))
        if not self.results.workload.fresh_prompts:
            return prompts
        # The start time keeps them new even to a server that has served an earlier A/B.
        seed = f"{self.results.started} {len(self.results.runs)} {occasion}"
        shared = self.results.workload.prompts == "shared"
        return random_prompts([len(prompt) for prompt in prompts], seed, shared)

    async def _check_server(self, arm: Arm, status: Client, decoded: bool = True) -> ServerInfo:
        info = await self._retrying(status.server_info)
        try:
            arm.check_server(info, decoded)
        except Failed as error:
            raise Failed(f"{error}. {self.host.advice}") from None
        return info

    async def _retrying(self, request: Callable[[], Awaitable[Result]]) -> Result:
        """Make a request that is not timed, and repeat it after a failure that may pass."""
        for _ in range(ATTEMPTS - 1):
            try:
                return await request()
            except RequestFailed as error:
                if error.http_status in FINAL_REFUSALS:
                    raise
                warning = f"a request was sent again: {self.describe_error(error)}"
                if warning not in self._warnings:
                    self._warnings.append(warning)
            await asyncio.sleep(RETRY_AFTER_S)
        return await request()

    async def _exit_reason_within(self, seconds: float) -> str | None:
        """Wait up to `seconds` for the server to end, and return how it did.

        A crash shows first as failed requests, while the server is still on its way down.
        """
        deadline = time.monotonic() + seconds * self.host.restarts
        while not (exit_reason := self.host.exit_reason()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return exit_reason
