"""Runs the arms in turn: start, prove, warm up, sweep, compare answers, prove again, stop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice

from aiohttp import ClientSession

from ...errors import Failed
from ...serving.client import Client, Prompt, RequestFailed
from ...serving.protocol import ServerInfo
from . import answers
from .arms import Arm
from .hosts import Host
from .load import in_slots, measure
from .prompts import random_prompts
from .results import Agreement, Results, Run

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
    _reference: list[answers.Answer] = field(default_factory=list)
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
                    cause = await self._death_within(DYING_S) or error
                    raise Failed(f"{arm.name}, round {round_}: {cause}") from None
                finally:
                    progress.cancel()

    async def _run_arm(self, arm: Arm, round_: int, load: Client, status: Client) -> None:
        work, ready_s = self.results.workload, await self._wait_until_ready(load, status)
        await self._prove(arm, status, decoded=False)
        self.say(f"  ready after {ready_s:.0f} s")
        self._doing = "warming up"
        await self._warm_up(load)
        before = await self._prove(arm, status)
        run = Run(
            arm=arm.name, round=round_, ready_s=ready_s, sglang=before.releases["sglang"],
            vllm=before.releases["vllm"], model=before.model_path, ranks=len(before.ranks),
            status=next(iter(before.ranks), None),
        )  # fmt: skip
        # Data-parallel ranks divide the requests, so their batches are not the concurrencies.
        if len(before.replicas) == 1 and all(map(run.is_all_stock_at, work.concurrency)):
            raise Failed("every layer is routed to stock at these concurrencies; try ROUTE=ours")
        self.results.runs.append(run)
        for level in work.concurrency:
            self._doing = f"measuring concurrency {level}"
            prompts = self._prompts_for(level * work.requests_per_slot, f"{round_} {level}")
            point = await measure(load, prompts, level, work.new_tokens)
            after = await self._prove(arm, status)  # A point counts only if no fallback came.
            run.points.append(point)
            run.status = next(iter(after.ranks), None)
            self.save()
            errors = f", {point.errors} errors" if point.errors else ""
            self.say(f"  concurrency {level}: {point.tokens_per_s:,.0f} tokens/s{errors}")
        if load.url != status.url and after.shows_no_load_since(before):
            run.warnings.append(f"{status.url} shows no sign of the load. Is it behind the router?")
        if load.extra_fields:
            run.warnings.append("its KV transfer is fake, so it decodes from no real prompt.")
        elif self.compare_answers:
            run.agreement = await self._compare_answers(load)
        self.save()

    async def _compare_answers(self, load: Client) -> Agreement:
        """The first run is the baseline's, so it also gives the reference."""
        self._doing = "comparing answers"
        slots = max(*self.results.workload.concurrency, answers.LEAST_HEAVY_SLOTS)
        probes = list(islice(cycle(self.prompts), slots))
        ask = partial(load.steps, tokens=answers.NEW_TOKENS, top=answers.TOP_TOKENS)
        broken_reference = 0
        if not self._reference:
            self._reference = await in_slots(ask, probes, answers.LIGHT_SLOTS)
            broken_reference = answers.broken_steps(self._reference)
        agreement = answers.agreement(self._reference, await in_slots(ask, probes, slots))
        agreement.broken_steps += broken_reference
        return agreement

    async def _wait_until_ready(self, load: Client, status: Client) -> float:
        """Ready means that a real generation has come back, through the router if there is one."""
        started = time.monotonic()
        refusal = "no answer"

        async def keep_asking() -> None:
            nonlocal refusal
            while not self.host.death():
                try:
                    await load.suit(status)
                    await load.generate(min(self.prompts, key=len), WARM_UP_TOKENS)
                    return
                except RequestFailed as error:
                    if not self.host.restarts or error.http_status in FINAL_REFUSALS:
                        raise
                    refusal = str(error)
                    self._doing = f"not ready: {refusal}"
                await asyncio.sleep(POLL_S)
            raise Failed("the server ended")

        self._doing = f"waiting for a generation from {load.url}"
        if not self.results.runs:
            self.say(f"  load goes to {load.url}, and the status comes from {status.url}")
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
            await measure(load, prompts, slots, WARM_UP_TOKENS)

    def _prompts_for(self, count: int, occasion: str) -> list[Prompt]:
        prompts = list(islice(cycle(self.prompts), count))
        if not self.results.workload.fresh_prompts:
            return prompts
        # New to a server that is never restarted, too, whatever has been sent to it before.
        seed = f"{self.results.started} {len(self.results.runs)} {occasion}"
        return random_prompts([len(prompt) for prompt in prompts], seed)

    async def _prove(self, arm: Arm, status: Client, decoded: bool = True) -> ServerInfo:
        info = await status.server_info()
        try:
            arm.prove(info, decoded)
        except Failed as error:
            raise Failed(f"{error}. {self.host.advice}") from None
        return info

    async def _death_within(self, seconds: float) -> str | None:
        """A crash shows first as failed requests, while the server is still on its way down."""
        deadline = time.monotonic() + seconds * self.host.restarts
        while not (death := self.host.death()) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return death
