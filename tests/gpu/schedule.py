"""The pytest plugin with which scripts/test-gpu shares one card among many workers."""

from itertools import islice

import pytest
import torch

from .locks import holding


def pytest_addoption(parser):
    parser.addoption("--timing", action="store_true", help="run the timing tests, not the others")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def wanted(item):
        timing = item.get_closest_marker("timing") is not None
        return timing == config.option.timing and not item.get_closest_marker("host_only")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    items[:] = slow_ones_first([*filter(wanted, items)], workers)


def slow_ones_first(items, workers):
    """`--dist worksteal` gives each worker an equal run of the list, and steals from its end."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    quick = (item for item in items if not item.get_closest_marker("slow"))
    ordered = []
    for worker in range(workers):
        share, own = (len(items) - len(ordered)) // (workers - worker), slow[worker::workers]
        ordered += [*own, *islice(quick, max(share - len(own), 0))]
    return [*ordered, *quick]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker("big"):
        return (yield from _giving_memory_back())
    with holding("big"):
        return (yield from _giving_memory_back())


def _giving_memory_back():
    try:
        return (yield)
    finally:
        if torch.cuda.memory_reserved() > 256 << 20:  # Freeing synchronises, so small sums stay.
            torch.cuda.empty_cache()
