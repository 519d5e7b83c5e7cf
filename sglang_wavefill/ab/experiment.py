"""Runs the arms in turn: start, prove, warm up, sweep, compare answers, prove again, stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice

from aiohttp import ClientSession

from sglang_wavefill.deploy.client import Client, Prompt, RequestFailed
from sglang_wavefill.deploy.secrets import redacted_value
from sglang_wavefill.engines.common.http import ServerInfo
from sglang_wavefill.errors import Failed

from . import logprobs
from .arms import Arm
from .load import ATTEMPTS, RETRY_AFTER_S, Answer, in_slots, measure, random_prompts
from .results import Agreement, Results, Run
from .servers import Host

POLL_S, PROGRESS_EVERY_S, DYING_S = 0.25, 30, 3
WARM_UP_TOKENS = 8
# A server or router that is still starting refuses connections, or answers with another status.
FINAL_REFUSALS = (400, 401, 403, 404, 405, 413, 422)


@dataclass
class Experiment:
    results: Results
    host: Host
    prompts: list[Prompt]
    start_timeout_s: float
    compare_answers: bool
    save: Callable[[], None]
    say: Callable[[str], None]
    describe: Callable[[Failed], str]
    """Puts a failure in words that are safe to share."""
    _warnings: list[str] = field(default_factory=list)
    _reference: list[logprobs.Answer] = field(default_factory=list)
    _doing: str = ""

    async def run(self, session: ClientSession) -> None:
        """Fills `results`. The order reverses in each round, so that a steady drift cancels."""
        arms, rounds = self.results.arms, self.results.rounds
        order = [(r + 1, arm) for r in range(rounds) for arm in (arms[::-1] if r % 2 else arms)]
        for number, (round_, arm) in enumerate(order, 1):
            self.say(f"[{number}/{len(order)}] round {round_}: {arm.name}")
            with self.host.serving(arm, round_) as urls:
                progress = asyncio.create_task(self._show_life())
                try:
                    await self._run_arm(arm, round_, *(Client(session, url) for url in urls))
                except Failed as error:
                    cause = await self._death_within(DYING_S) or self.describe(error)
                    raise Failed(f"{arm.name}, round {round_}: {cause}") from None
                finally:
                    progress.cancel()

    async def _run_arm(self, arm: Arm, round_: int, load: Client, status: Client) -> None:
        self._warnings = []
        work, ready_s = self.results.workload, await self._wait_until_ready(load, status)
        await self._prove(arm, status, decoded=False)
        self.say(f"  ready after {ready_s:.0f} s")
        self._doing = "warming up"
        await self._warm_up(load)
        before = await self._prove(arm, status)
        model = before.model_path and redacted_value("model", before.model_path)
        run = Run(
            arm=arm.name, round=round_, ready_s=ready_s, sglang=before.releases["sglang"],
            vllm=before.releases["vllm"], model=model, ranks=len(before.ranks),
            status=next(iter(before.ranks), None),
        )  # fmt: skip
        run.warnings = self._warnings
        # Data-parallel ranks divide the requests, so their batches are not the concurrencies.
        if len(before.replicas) == 1 and all(map(run.is_all_stock_at, work.concurrency)):
            raise Failed("every layer is routed to stock at these concurrencies; try ROUTE=ours")
        self.results.runs.append(run)
        for level in work.concurrency:
            self._doing = f"measuring concurrency {level}"
            prompts = self._prompts_for(level * work.requests_per_slot, f"{round_} {level}")
            point = await measure(load, prompts, level, work.new_tokens, self.describe)
            after = await self._prove(arm, status)  # A point counts only if no fallback came.
            run.points.append(point)
            run.status = next(iter(after.ranks), None)
            self.save()
            errors = f", {point.errors} errors" if point.errors else ""
            self.say(f"  concurrency {level}: {point.tokens_per_s:,.0f} tokens/s{errors}")
        if load.url != status.url and after.shows_no_load_since(before):
            doubt = f"{status.name} shows no sign of the load. Is it behind the router?"
            run.warnings.append(doubt)
        if load.extra_fields:
            run.warnings.append("its KV transfer is fake, so it decodes from no real prompt.")
        elif self.compare_answers:
            agreement = await self._compare_answers(arm, load)
            await self._prove(arm, status)
            run.agreement = agreement
        self.save()

    async def _compare_answers(self, arm: Arm, load: Client) -> Agreement | None:
        """The baseline's first run that can do so also gives the reference."""
        self._doing = "comparing answers"
        if not self._reference and arm is not self.results.arms[0]:
            return None
        slots = max(*self.results.workload.concurrency, logprobs.MIN_HEAVY_SLOTS)
        probes = list(islice(cycle(self.prompts), slots))

        def ask(prompt: Prompt) -> Awaitable[logprobs.Answer]:
            steps = partial(load.steps, prompt, logprobs.NEW_TOKENS, logprobs.TOP_TOKENS)
            return self._retrying(steps)

        try:
            reference = self._reference or await in_slots(ask, probes, logprobs.LIGHT_SLOTS)
            agreement = logprobs.agreement(reference, await in_slots(ask, probes, slots))
        except RequestFailed as error:
            self._warnings.append(f"its answers could not be compared: {self.describe(error)}")
            return None
        if not self._reference:
            self._reference = reference
            agreement.broken_steps += logprobs.broken_steps(reference)
        return agreement

    async def _wait_until_ready(self, load: Client, status: Client) -> float:
        """Ready means that a real generation has come back, through the router if there is one."""
        started = time.monotonic()
        refusal = "no answer"

        async def ask() -> None:
            await load.suit(status)
            await load.generate(min(self.prompts, key=len), WARM_UP_TOKENS)

        async def keep_asking() -> None:
            nonlocal refusal
            while not self.host.death():
                try:
                    return await (ask() if self.host.restarts else self._retrying(ask))
                except RequestFailed as error:
                    if not self.host.restarts or error.http_status in FINAL_REFUSALS:
                        raise
                    refusal = self.describe(error)
                    self._doing = f"not ready: {refusal}"
                await asyncio.sleep(POLL_S)
            raise Failed("the server ended")

        self._doing = f"waiting for a generation from {load.name}"
        if not self.results.runs:
            self.say(f"  load goes to {load.name}, and the status comes from {status.name}")
        try:
            await asyncio.wait_for(keep_asking(), self.start_timeout_s)
        except asyncio.TimeoutError:
            raise Failed(f"not ready after {self.start_timeout_s:g} s: {refusal}") from None
        return time.monotonic() - started

    async def _show_life(self) -> None:
        started = time.monotonic()
        while True:
            await asyncio.sleep(PROGRESS_EVERY_S)
            self.say(f"  {time.monotonic() - started:.0f} s: {self._doing}")

    async def _warm_up(self, load: Client) -> None:
        """Every prompt once, then each concurrency, so that caches fill and kernels compile."""
        levels = self.results.workload.concurrency
        batches = [(self.prompts, max(levels))]
        batches += [(self._prompts_for(level, f"warm-up {level}"), level) for level in levels]
        for prompts, slots in batches:
            await measure(load, prompts, slots, WARM_UP_TOKENS, self.describe)

    def _prompts_for(self, count: int, occasion: str) -> list[Prompt]:
        prompts = list(islice(cycle(self.prompts), count))
        if not self.results.workload.fresh_prompts:
            return prompts
        # New to a server that is never restarted, too, whatever has been sent to it before.
        seed = f"{self.results.started} {len(self.results.runs)} {occasion}"
        return random_prompts([len(prompt) for prompt in prompts], seed)

    async def _prove(self, arm: Arm, status: Client, decoded: bool = True) -> ServerInfo:
        info = await self._retrying(status.server_info)
        try:
            arm.prove(info, decoded)
        except Failed as error:
            raise Failed(f"{error}. {self.host.advice}") from None
        return info

    async def _retrying(self, request: Callable[[], Awaitable[Answer]]) -> Answer:
        """For requests that are not timed."""
        for _ in range(ATTEMPTS - 1):
            try:
                return await request()
            except RequestFailed as error:
                if error.http_status in FINAL_REFUSALS:
                    raise
                warning = f"a request was sent again: {self.describe(error)}"
                if warning not in self._warnings:
                    self._warnings.append(warning)
            await asyncio.sleep(RETRY_AFTER_S)
        return await request()

    async def _death_within(self, seconds: float) -> str | None:
        """A crash shows first as failed requests, while the server is still on its way down."""
        deadline = time.monotonic() + seconds * self.host.restarts
        while not (death := self.host.death()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return death
