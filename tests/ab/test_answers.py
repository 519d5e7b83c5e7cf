"""The verdict on answers, from simulated servers whose faults and rounding are known."""

import math
import random

import pytest

from sglang_wavefill.ab.logprobs import NEW_TOKENS, TOP_TOKENS, agreement, judge_answers
from sglang_wavefill.ab.results import Run
from sglang_wavefill.engines.common.http import TokenLogprobs

# These give a little over the gaps of SmolLM2-135M: 0.035 from itself, 0.057 between kernels.
OWN_ROUNDING, OTHER_ROUNDING = 0.045, 0.075


def answer(prompt, rounding=0.0, seed=0):
    """Greedy, over a heavy-tailed distribution that all of the earlier tokens decide."""
    steps, noise = [], random.Random(f"{prompt} {seed}")
    for _ in range(NEW_TOKENS):
        model = random.Random(f"{prompt} {[step.token for step in steps]}")
        logits = {t: 2 * model.expovariate(1) for t in model.sample(range(50_000), 40)}
        logits = {t: logit + noise.gauss(0, rounding) for t, logit in logits.items()}
        total = math.log(sum(map(math.exp, logits.values())))
        top = sorted(logits, key=logits.get, reverse=True)[:TOP_TOKENS]
        steps.append(TokenLogprobs(top[0], {token: logits[token] - total for token in top}))
    return steps


def answers(prompts, rounding=0.0, seed=0):
    return [answer(prompt, rounding, seed) for prompt in prompts]


def judged(reference, own, *found):
    def run(each):
        return Run(arm="", round=1, ready_s=0, agreement=each and agreement(reference, each))

    return judge_answers([run(own)], [*map(run, found)])


REFERENCE, OWN = answers(range(64)), answers(range(64), OWN_ROUNDING, "own")
HONEST = answers(range(64), OTHER_ROUNDING)


def test_near_ties_raise_no_alarm_even_at_the_first_token():
    first_tokens_apart = 0
    for trial in range(30):
        prompts = range(16 * trial, 16 * trial + 16)
        reference, found = answers(prompts), answers(prompts, OTHER_ROUNDING, "ours")
        verdict = judged(reference, answers(prompts, OWN_ROUNDING), found)
        assert verdict.verdict == "agree" and verdict.mean_gap > 0.05
        first_tokens_apart += sum(
            a[0].token != b[0].token for a, b in zip(reference, found, strict=True)
        )
    assert first_tokens_apart >= 5


@pytest.mark.parametrize(("rounding", "verdict"), [(OTHER_ROUNDING, "agree"), (0.3, "differ")])
def test_a_baseline_that_repeats_itself_exactly_still_allows_rounding(rounding, verdict):
    assert judged(REFERENCE, REFERENCE, answers(range(64), rounding)).verdict == verdict


@pytest.mark.parametrize("corrupt", [1, 3, 32, 60, 64])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_unrelated_answers_differ(corrupt, start):
    found = [REFERENCE[n][:start] + answer(f"other {n}")[start:] for n in range(corrupt)]
    assert judged(REFERENCE, OWN, HONEST, found + HONEST[corrupt:]).verdict == "differ"


def test_an_outlier_of_the_baselines_does_not_hide_many_unrelated_answers():
    own = [OWN[0][:1] + answer("a flip of the experts' routing")[1:], *OWN[1:]]
    found = answers(range(100, 116)) + HONEST[16:]
    assert judged(REFERENCE, own, HONEST).verdict == "agree"
    assert judged(REFERENCE, own, found).verdict == "differ"


@pytest.mark.parametrize("step", [0, 5])
def test_a_token_that_was_nowhere_near_a_tie_differs(step):
    steps = list(REFERENCE[0])
    steps[step] = steps[step]._replace(token=min(steps[step].top, key=steps[step].top.get))
    assert judged(REFERENCE, OWN, [steps, *HONEST[1:]]).verdict == "differ"


@pytest.mark.parametrize("length", [0, 1, NEW_TOKENS - 1])
def test_an_answer_that_ends_early_differs(length):
    verdict = judged(REFERENCE, OWN, [REFERENCE[0][:length], *HONEST[1:]])
    assert (verdict.verdict, verdict.reason) == ("differ", "1 of them ended early")


@pytest.mark.parametrize(
    ("step", "top", "verdict"),
    [
        (0, {1: math.nan}, "differ"),
        (9, {1: math.inf}, "differ"),
        (9, {}, "differ"),
        (0, {}, "agree"),
    ],
)
def test_only_the_prefill_may_lack_log_probabilities(step, top, verdict):
    steps = list(HONEST[0])
    steps[step] = steps[step]._replace(top=top)
    assert judged(REFERENCE, OWN, [steps, *HONEST[1:]]).verdict == verdict


def test_answers_that_all_part_at_a_tie_are_untested():
    first, *rest = REFERENCE[0]
    tie = first.top | {-1: first.top[first.token]}
    reference, found = ([[TokenLogprobs(token, tie), *rest]] * 16 for token in (first.token, -1))
    verdict = judged(reference, reference, found)
    assert verdict.verdict == "untested" and "only 0 steps" in verdict.reason


def test_a_run_that_was_not_compared_leaves_its_arm_untested():
    assert judged(REFERENCE, OWN, HONEST, None).verdict == "untested"
