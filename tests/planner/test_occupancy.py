import pytest

from sglang_wavefill import waves
from sglang_wavefill.planner.devices import SM90, SM120
from sglang_wavefill.planner.waves import ResourceUsage


@pytest.mark.parametrize(
    ("ctas", "per_sm", "count", "utilization"),
    [
        (200, 1, 2, 200 / 264),
        (132, 1, 1, 1),
        (133, 1, 2, 133 / 264),
        (200, 2, 1, 200 / 264),
        (0, 1, 0, 0),
    ],
)
def test_waves(ctas, per_sm, count, utilization):
    result = waves(ctas=ctas, sms=132, ctas_per_sm=per_sm)
    assert (result.count, result.utilization) == (count, utilization)


@pytest.mark.parametrize(("name", "value"), [("ctas", -1), ("sms", 0), ("ctas_per_sm", 0)])
def test_impossible_counts_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        waves(**{"ctas": 1, "sms": 1, "ctas_per_sm": 1} | {name: value})


@pytest.mark.parametrize(
    ("resource_usage", "on_sm90", "on_sm120"),
    [
        (ResourceUsage(4, 255, 82_112), 2, 1),
        (ResourceUsage(4, 168, 1_000), 3, 3),
        (ResourceUsage(4, 169, 1_000), 2, 2),
        (ResourceUsage(8, 32, 0), 8, 6),
        (ResourceUsage(1, 16, 0), 32, 24),
        (ResourceUsage(4, 64, 101_376), 2, 1),
        (ResourceUsage(4, 64, 232_448), 1, 0),
    ],
)
def test_residency_under_each_limit(resource_usage, on_sm90, on_sm120):
    assert (resource_usage.ctas_per_sm(SM90), resource_usage.ctas_per_sm(SM120)) == (
        on_sm90,
        on_sm120,
    )
