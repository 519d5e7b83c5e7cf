"""The intervals hold the true ratio as often as they claim."""

import asyncio
import math
import random
from contextlib import contextmanager

import pytest
from scipy import stats

from sglang_wavefill.ab.arms import choose_arms
from sglang_wavefill.ab.experiment import Experiment
from sglang_wavefill.ab.results import Agreement, Point, Results, Run, Workload
from sglang_wavefill.ab.servers import RunningServers, Urls
from sglang_wavefill.ab.summary import compare, speed_failures, summarise
from sglang_wavefill.deploy.client import open_session

from .servers import stand_in

OTHER_FIGURES = dict.fromkeys(
    ("request_tokens_per_s", "latency_p50_s", "itl_p50_ms", "itl_p99_ms", "requests"), 1
)


def empty_results(levels, rounds):
    workload = Workload(
        concurrency=levels, requests_per_slot=1, new_tokens=2, prompts="even", prompt_tokens=1,
        fresh_prompts=False,
    )  # fmt: skip
    return Results(
        format_version=1, kind="ab", command="", started="", wavefill="", restarts=True,
        rounds=rounds, workload=workload, arms=choose_arms("stock", [], control=False),
    )  # fmt: skip


def simulated(generator, ratio, rounds=4, start_noise=0.01, drift=0.0):
    """Each start has a speed of its own, and each point noise on top of it."""
    results = empty_results([48, 64, 80, 96], rounds)
    for round_ in range(rounds):
        for arm in results.arms[:: -1 if round_ % 2 else 1]:
            speed = generator.lognormvariate(drift * len(results.runs), start_noise)
            speed *= ratio if arm.backend == "wavefill" else 1
            points = [
                Point(
                    concurrency=c,
                    tokens_per_s=c * speed * generator.lognormvariate(0, 0.01),
                    **OTHER_FIGURES,
                )
                for c in results.workload.concurrency
            ]
            results.runs.append(Run(arm=arm.name, round=round_, ready_s=0, points=points))
    return results


def ratios(results):
    ours = summarise(results).arms[1]
    return [ours.overall, *(row.speed for row in ours.rows)]


def test_one_interval_is_welchs():
    baseline, arm = [100, 104, 97, 99], [108, 120, 111]
    logs = [list(map(math.log, values)) for values in (arm, baseline)]
    expected = stats.ttest_ind(*logs, equal_var=False).confidence_interval(0.99)
    found = compare(baseline, arm, family=5)
    assert (found.low, found.high) == pytest.approx(tuple(map(math.exp, expected)))


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(
    "noise", [{"start_noise": 0}, {"start_noise": 0.03}, {"rounds": 3}, {"drift": 0.01}], ids=str
)
def test_all_of_an_arms_intervals_hold_together(noise):
    generator = random.Random(0)
    trials = [ratios(simulated(generator, 1.05, **noise)) for _ in range(400)]
    assert sum(all(r.low <= 1.05 <= r.high for r in trial) for trial in trials) >= 0.94 * 400


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1.1, "faster"), (1, "inconclusive"), (0.9, "slower")]
)
def test_the_verdicts_and_the_gate_are_usually_right(ratio, verdict):
    generator = random.Random(1)
    trials = [simulated(generator, ratio) for _ in range(100)]
    assert sum(all(r.verdict == verdict for r in ratios(trial)) for trial in trials) >= 90
    passes = sum(not any(speed_failures(trial, summarise(trial), 1)) for trial in trials)
    assert passes >= 95 if verdict == "faster" else passes <= 3


def test_failed_requests_withhold_a_verdict():
    results = simulated(random.Random(0), 2)
    results.runs[0].points[1].errors = 1
    assert [r.verdict == "faster" for r in ratios(results)] == [False, True, False, True, True]
    assert list(speed_failures(results, summarise(results), 1)) == ["stock had 1 failed requests"]


@pytest.mark.parametrize(
    ("own", "found", "spread", "verdict"),
    [(0.1, 0.2, 9, "agree"), (0.1, 0.3, 9, "differ"), (0.2, 0.3, 0.8, "untested")],
)
def test_answers_agree_only_where_they_could_have_differed(own, found, spread, verdict):
    results = simulated(random.Random(0), 1)
    for run in results.runs:  # One bad run is enough.
        gap = found if run is results.runs[1] else own
        run.agreement = Agreement(
            steps=99, mean_gap=gap, worst_gap=1, broken_steps=0, spread=spread
        )
    assert summarise(results).arms[1].answers.verdict == verdict


def test_noise_near_a_threshold_raises_no_alarm():
    results = simulated(random.Random(0), 1)
    for run in results.runs:
        steps = 17 if run.arm == "stock" else 15
        run.agreement = Agreement(steps=steps, mean_gap=0.1, worst_gap=1, broken_steps=0, spread=9)
        for point, rate in zip(run.points, (1_000, 995, 1_000, 950), strict=True):
            point.tokens_per_s = rate
    ours = summarise(results).arms[1]
    assert ours.answers.verdict == "agree"
    assert [row.falls for row in ours.rows] == [False, False, False, True]


class NoisyStarts(RunningServers):
    """The stand-in, at a pace that is drawn anew for each start. wavefill is 1.5 times as fast."""

    def __init__(self, url, seed):
        self.url, self.generator = url, random.Random(seed)

    @contextmanager
    def serving(self, arm, round_):
        ms = (600 if arm.backend == "stock" else 400) * self.generator.lognormvariate(0, 0.1)
        yield Urls(*[f"{self.url}/{arm.backend}/{ms}"] * 2)


@pytest.mark.full
def test_coverage_against_the_stand_in():
    async def run_all(url):
        experiments = [
            Experiment(
                empty_results([2], 4), NoisyStarts(url, seed), [[1]], 60, False, list, str, str
            )
            for seed in range(40)
        ]
        async with open_session(60) as session:
            await asyncio.gather(*(each.run(session) for each in experiments))
        return [summarise(each.results).arms[1].overall for each in experiments]

    with stand_in() as url:
        found = asyncio.run(run_all(url))
    assert sum(each.low <= 1.5 <= each.high for each in found) >= 35
    assert sum(each.verdict == "faster" for each in found) >= 30
