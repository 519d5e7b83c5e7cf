"""What tuned tables change in a dense plan: its route, its partitions and its sharing."""

from dataclasses import replace

import pytest

from sglang_wavefill.engines.common.dense_routes import DenseRoutes
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.sharing.plan import RACED_BATCH
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from sglang_wavefill.planner.plan import NOT_RACED
from sglang_wavefill.race.base import MAX_RACED_BATCH
from sglang_wavefill.race.sharing import UNSHARED
from sglang_wavefill.tables.entries.dense import SharingEntry
from sglang_wavefill.tables.lookup import TunedTables
from tests.dense_tables import dense_entries

H100, RTX = GPUS["h100"], GPUS["rtx-pro-6000"]
LLAMA, WIDE = DenseSpec(32, 8, 128, 128), DenseSpec(128, 1, 576, 512, mla=True)
FORCE = Overrides(force_ours=True)


def tables_of(entries=(), **fields):
    tuned_tables = TunedTables(**fields)
    tuned_tables.add(entries, "a file")
    return tuned_tables


def raced(spec, routes):
    return tables_of(dense_entries(spec, routes, "fa3", parts=7))


def sharing_entry(use_stock):
    return SharingEntry(
        layer=LLAMA, batch=RACED_BATCH, use_stock=use_stock, stock=UNSHARED, us={}, stock_us={},
        tall_cost=2.5, reread_cost=0.25, fixed_cost=99.0,
    )  # fmt: skip


@pytest.mark.parametrize("gpu", [H100, RTX])
@pytest.mark.parametrize("spec", [LLAMA, WIDE])
def test_the_race_decides_each_batch_whatever_the_built_in_rule_says(gpu, spec):
    tuned_tables = raced(spec, {1: "ours", 8: "ours", 32: "stock"})
    plans = [plan_dense(gpu, spec, n, NO_OVERRIDES, tuned_tables) for n in (1, 4, 8, 9, 32)]
    assert [plan.route.ours for plan in plans] == [True, True, True, False, False]
    assert plans[-1].summary() == f"{spec} stock (no faster than fa3 when raced)"
    assert plan_dense(gpu, spec, 32, FORCE, tuned_tables).route.ours


def test_with_no_result_only_an_h100_follows_the_built_in_rule():
    def route(gpu, spec, **fields):
        return plan_dense(gpu, spec, 8, NO_OVERRIDES, tables_of(**fields)).route

    assert route(H100, LLAMA).ours and not route(H100, WIDE).ours
    assert route(RTX, LLAMA) == route(replace(H100, sms=114), LLAMA) == NOT_RACED
    forecast = route(RTX, LLAMA, awaits_race=True)
    assert forecast.ours and forecast.awaits_race


def test_tuned_partitions_hold_at_their_own_batch_unless_a_pin_overrides_them():
    tuned_tables = raced(LLAMA, {1: "ours", 8: "ours"})
    own, between = (plan_dense(H100, LLAMA, n, NO_OVERRIDES, tuned_tables) for n in (8, 4))
    assert (own.partitions, own.ctas, own.tuned_table) == (7, 56, "a file")
    assert (between.partitions, between.tuned_table) == (
        plan_dense(H100, LLAMA, 4).partitions,
        None,
    )
    assert plan_dense(H100, LLAMA, 8, Overrides(nsplit=3), tuned_tables).partitions == 24


def test_a_server_shares_only_where_that_was_measured_to_pay():
    def sharing(gpu, tuned_tables, overrides=NO_OVERRIDES):
        return plan_dense(gpu, LLAMA, 48, overrides, tuned_tables).sharing

    assert sharing(H100, tables_of()) == sharing(H100, None) is not None
    assert sharing(RTX, tables_of()) is None
    assert sharing(RTX, tables_of(), FORCE) == sharing(RTX, None) is not None
    assert sharing(H100, tables_of([sharing_entry(use_stock=True)])) is None
    measured = sharing(RTX, tables_of([sharing_entry(use_stock=False)]))
    assert (measured.tall_cost, measured.reread_cost, measured.fixed_cost) == (2.5, 0.25, 99.0)


@pytest.mark.parametrize(("gpu", "name"), [(H100, "stock"), (RTX, "ours")])
@pytest.mark.parametrize(("limit", "largest_raced"), [(6, 6), (4_096, MAX_RACED_BATCH)])
def test_a_batch_past_the_largest_raced_follows_it(gpu, name, limit, largest_raced):
    routes = DenseRoutes(gpu, NO_OVERRIDES, raced(LLAMA, {1: name, largest_raced: name}), limit, ())
    assert routes.at(LLAMA, largest_raced + 2).name == name
    assert routes.all_ours([LLAMA]) == (routes.why_stock(LLAMA) is None) == (name == "ours")


def test_a_kind_is_all_stock_only_if_no_batch_within_the_request_limit_is_ours():
    tuned_tables = raced(LLAMA, {1: "stock", 8: "stock", 32: "ours", 64: "stock"})
    few, many = (DenseRoutes(H100, NO_OVERRIDES, tuned_tables, n, ()) for n in (16, 64))
    assert "no faster than fa3" in few.why_stock(LLAMA)
    assert many.why_stock(LLAMA) is None and not many.all_ours([LLAMA])
