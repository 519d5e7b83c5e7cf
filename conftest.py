"""Kernel tests run on the GPU if there is one, and in Triton's interpreter if not."""

import os
import random
from collections import defaultdict

import pytest
import torch

HAS_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
NO_GPU = "needs a GPU"
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

MARKERS = {
    "full": "is dear, so only scripts/test --all runs it; `sample=N` leaves N cases quick",
    "published": "checks the published timings, so only scripts/test --release runs it",
    "host_only": "runs no kernel on the card, so scripts/test-gpu leaves it out",
    "timing": "needs true timings, so scripts/test-gpu runs it last and alone",
    "big": "takes gigabytes of the card, so scripts/test-gpu runs one at a time",
    "slow": "takes a minute or so, so scripts/test-gpu starts it first",
}


def pytest_addoption(parser):
    tiers = "quick", "all", "release"
    parser.addoption("--tier", choices=tiers, help="run only this tier, as scripts/test does")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if HAS_GPU:
        from tests.gpu.locks import compile_each_kernel_once

        compile_each_kernel_once()


# It goes first so that `-k` does not change which cases are sampled.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not (tier := config.option.tier):
        return
    published = {item for item in items if item.get_closest_marker("published")}
    unwanted = {*items} - published if tier == "release" else published
    if tier == "quick":
        unwanted |= _dear(items)
    config.hook.pytest_deselected(items=[item for item in items if item in unwanted])
    items[:] = [item for item in items if item not in unwanted]


def _dear(items):
    """The tests that need a GPU, and those marked `full` but for a seeded sample of their cases."""
    dear, cases = {item for item in items if item.get_closest_marker("gpu")}, defaultdict(list)
    for item in items:
        if item not in dear and (marker := item.get_closest_marker("full")):
            cases[item.function, marker.kwargs.get("sample", 0)].append(item)
    for (_, sample), each in cases.items():
        dear.update(random.Random(0).sample(each, len(each))[sample:])
    return dear


@pytest.fixture(autouse=True)
def clean_settings_and_log(monkeypatch, tmp_path):
    from sglang_wavefill.log import warn_once
    from sglang_wavefill.race import cache

    for name in [*os.environ]:
        if name.upper().startswith("SGLANG_WAVEFILL_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(cache, "default_folder", lambda: tmp_path / "races")
    warn_once.cache_clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip(NO_GPU)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_other_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_other_skips((yield))


def _fail_other_skips(report):
    if report.skipped and NO_GPU not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"only want of a GPU may skip a test: {report.longrepr}"
    return report
