from types import SimpleNamespace

import pytest


@pytest.fixture
def wavefill(capsys):
    # The engines' tests load this file too, and a server never imports the commands.
    from sglang_wavefill.cli.main import main

    def run(command, *more):
        try:
            status = main([*command.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def dense_routes_of_an_h100(monkeypatch):
    """Route and share as on an H100 with no race, though a test's card has only a few SMs."""
    from sglang_wavefill.engines.common import dense, tables
    from sglang_wavefill.ops.dense import plan, sharing
    from sglang_wavefill.planner.devices import GPUS
    from sglang_wavefill.planner.plan import decide_route

    def open_unraced(races, gpu, device, settings):
        return tables.open_tables(races, gpu, device, settings.model_copy(update={"race": False}))

    monkeypatch.setattr(dense, "open_tables", open_unraced)
    monkeypatch.setattr(plan, "decide_route", lambda _, *rest: decide_route(GPUS["h100"], *rest))
    monkeypatch.setattr(sharing.plan, "is_measured", lambda _: True)


@pytest.fixture
def free_sharing(monkeypatch):
    """Share prefixes though a test's few keys could never pay for it, and report every step."""
    from sglang_wavefill.engines.common import dense
    from sglang_wavefill.ops.dense import plan, sharing

    monkeypatch.setattr(dense, "SHARING_REPORT_S", 0)
    monkeypatch.setattr(dense, "MIN_EAGER_SHARING_BATCH", 2)
    monkeypatch.setattr(sharing.plan, "FIXED_US", 0.0)
    monkeypatch.setattr(sharing.plan, "TALL_COST", 0.0)
    monkeypatch.setattr(sharing.plan, "FP8_TALL_COST", 0.0)
    plan._cached_plan.cache_clear()
    yield
    plan._cached_plan.cache_clear()
