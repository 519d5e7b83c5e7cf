"""Steps whose requests share prefixes give what each request would get alone."""

import random
from collections import Counter
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import pytest
import torch

from sglang_wavefill.engines.common.dense import plan_step
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.scheduler import COLUMNS, launch_schedule
from sglang_wavefill.ops.dense import selftest
from sglang_wavefill.ops.dense.decoder import DenseDecoder, MetadataBuffers
from sglang_wavefill.ops.dense.params import spec_of
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.reference import (
    dense_decode_reference,
    moved,
    run_arguments,
    sharing_params,
)
from sglang_wavefill.ops.dense.sharing import table as at
from sglang_wavefill.ops.dense.sharing.launch import launch_search
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import (
    DEVICE,
    KERNELS,
    assert_lse_matches,
    assert_matches,
    assert_splitting_costs_little,
    ints,
    on_gpu,
)

from .helpers import E4M3, FP16, assert_right, drafting, each_key, flat_params, gqa, mla

SHARING = Overrides(share_prefixes=True)
SMALL = gqa(4, 1, 64)
KEYS = [
    gqa(8, 2, 64, dtype=FP16, cache=E4M3, capped=True, sinks_dtype=FP16, live_scales=True),
    drafting(mla(8, 64, 16), 2),
    *on_gpu(gqa(32, 8), gqa(8, 8), drafting(gqa(28, 4), 4), mla(), mla(32), mla(cache=E4M3)),
    *on_gpu(drafting(gqa(8, 1, 256, cache=E4M3), 4)),
]


def eager_plan(spec, batch, partitions, members=3):
    """A plan that shares every stretch of four keys, whatever that costs."""
    plan = plan_dense(describe_gpu(torch.device(DEVICE)), spec, batch, SHARING)
    sharing = replace(
        plan.sharing, partitions=partitions, members=min(members, plan.sharing.members),
        min_stretch=4, min_keys=1, change_keys=2, tall_cost=0.0, fixed_cost=0.0,
    )  # fmt: skip
    return replace(plan, partitions=partitions, sharing=sharing)


def solve(params, partitions, use_gluon=KERNELS[-1], lse=None, members=3):
    """Return the result, and the reads that it saved."""
    plan, counts = eager_plan(spec_of(params), params.batch, partitions, members), no_counts()
    return selftest.run_poisoned(params, plan, use_gluon, lse, counts), int(counts[1])


def no_counts():
    return torch.zeros(2, dtype=torch.int64, device=DEVICE)


def random_tree(pick, batch, longest):
    """Paths through nested stretches, in no order. Some end where others go on, or are empty."""
    inner = [(0,), (0,)]
    for stretch in range(1, 7):
        inner.append((*pick.choice([(), *inner]), stretch))
    own = [pick.choice([0, 1, 5, longest]) for _ in range(batch)]
    paths = [(*pick.choice([(), *inner]), 7 + request) for request in range(batch - 2)]
    paths += [(0, 5 + batch), (0, 6 + batch)]
    pick.shuffle(paths)
    return paths, [longest] + [pick.randint(1, longest) for _ in range(6)] + own


def search(lists, plan, tokens=1):
    indptr, indices = ints([0, *accumulate(map(len, lists))]), ints([*chain(*lists)])
    table, counts = ints([-1] * at.table_size(len(lists))), no_counts()
    launch_schedule(indptr, len(indices), table, plan)
    launch_search(indptr, indices, table, counts, plan.sharing, tokens, radix=4)
    return table.tolist(), indices.tolist(), counts.tolist()


def keys_by_row(table, indices, partitions):
    """Follow the table as the kernel does: each row of scratch, with its request and its keys."""
    rows = {}
    for partition in range(partitions):
        begin, end, first, last = table[at.ITEM_SCHEDULE.value + partition * COLUMNS.value :][:4]
        for item in range(first, last):
            start, stop = table[at.ITEM_INDPTR.value + item : at.ITEM_INDPTR.value + item + 2]
            offset, member = table[at.ITEM_OFFSETS + item], table[at.ITEM_FIRST_MEMBERS + item]
            keys = indices[max(start, begin) + offset : min(stop, end) + offset]
            for index in range(member, member + table[at.ITEM_SIZES + item] * bool(keys)):
                position = index % at.MAX_BATCH.value
                row = table[at.FIRST_ROWS + position] + table[at.MEMBER_ROWS + index] + partition
                assert row not in rows
                rows[row] = table[at.ORDER + position], keys
    return rows


@pytest.mark.parametrize("seed", range(12))
def test_each_request_gets_exactly_its_own_keys(seed):
    pick = random.Random(seed)
    paths, stretches = random_tree(pick, pick.randint(2, 14), 12)
    slots = [list(range(a, b)) for a, b in pairwise([0, *accumulate(stretches)])]
    lists = [[slot for each in path for slot in slots[each]] for path in paths]
    for spoilt in pick.sample(lists, seed % 3):  # No prefix cache would make such lists.
        if len(spoilt) > 6:
            spoilt[pick.randrange(5, len(spoilt))] = pick.choice([-1, 0, 999])
    plan, tokens = eager_plan(SMALL.spec, len(lists), pick.randint(1, 40)), pick.choice([1, 3])
    table, indices, (listed, saved) = search(lists, plan, tokens)
    assert table[at.IS_SHARED] == 1 and listed == len(indices) and 0 < saved < listed

    rows = keys_by_row(table, indices, plan.partitions)
    jobs = table[at.JOBS.value :][: 2 * table[at.JOB_COUNT]]
    shares = Counter(
        (a & 0xFFFF, b & 0xFFFF, b >> 16) for a, b in zip(*[iter(jobs)] * 2, strict=True)
    )
    assert sorted(request for request, *_ in shares) == [r for r, x in enumerate(lists) if x]
    for (request, first_row, segments), count in shares.items():
        merged = [rows.pop(row) for row in range(first_row, first_row + segments)]
        assert {owner for owner, _ in merged} == {request}
        assert [key for _, keys in merged for key in keys] == lists[request]
        assert count in (1, 4, 16) and (count == 1 or count < segments) and segments <= 4 * count
    assert not rows


def test_interleaved_and_nested_groups_are_each_read_once():
    system, documents = [*range(100, 120)], ([*range(200, 230)], [*range(300, 340)])
    lists = [[*system, *documents[request % 2], request] for request in range(6)]
    *_, (listed, saved) = search(lists, eager_plan(SMALL.spec, 6, 5, members=16))
    assert listed - saved == 20 + 30 + 40 + 6


@pytest.mark.parametrize(
    ("shared", "own", "pays"), [(8_192, 512, True), (64, 64, False), (256, 8_192, False)]
)
def test_only_long_prefixes_are_worth_sharing(shared, own, pays):
    lists = [[*range(shared), *[shared + request] * own] for request in range(8)]
    table, _, (_, saved) = search(lists, plan_dense(GPUS["h200"], gqa(32, 8).spec, 8, SHARING))
    assert (table[at.IS_SHARED], saved) == (pays, 7 * shared * pays)
    ordinary_end = table[1]
    assert (ordinary_end == 0) == pays


def test_levels_stop_where_scratch_is_full():
    lists = [[*range(20), *[100 + r // 2] * 20, 200 + r] for r in range(6)]
    plan = eager_plan(SMALL.spec, 6, partitions=2, members=6)
    plan = replace(plan, sharing=replace(plan.sharing, scratch_rows=2 * 6 + 6 + 6))
    table, indices, (_, saved) = search(lists, plan)
    assert saved == 5 * 20 and max(keys_by_row(table, indices, 2)) < plan.sharing.scratch_rows


@each_key(KEYS)
@pytest.mark.parametrize("partitions", [5, *on_gpu(1, 120)])
def test_a_random_tree_matches_the_reference(key, partitions):
    params = sharing_params(key, *random_tree(random.Random(partitions), 9, 90), DEVICE)
    lse = torch.full(params.out_shape[:2], torch.nan, device=DEVICE)
    result, saved = solve(params, partitions, lse=lse, members=3 if partitions == 5 else 64)
    reference, reference_lse = dense_decode_reference(moved(params, "cpu"), return_lse=True)
    assert saved > 0
    assert_matches(result.cpu(), reference)
    assert_lse_matches(lse.cpu(), reference_lse)


@pytest.mark.parametrize(
    "lists",
    [
        [[1, *range(2, 12)], [1, *range(12, 22)]],
        [[*range(1, 12)], [*range(2, 12), 1], [21, *range(1, 12)]],
        [[*range(1, 20)], [*range(1, 9)], [*range(1, 20)]],
        [[*range(1, 9)], [*range(1, 9)], [0], [0], [0]],
        [[*range(1, 7), 21, *range(8, 20)], [*range(1, 20)]],
    ],
    ids=["first slot", "other positions", "wholly a prefix", "padding", "between samples"],
)
@pytest.mark.parametrize("use_gluon", KERNELS)
def test_prefixes_that_only_seem_shared(lists, use_gluon):
    params = flat_params(SMALL, {slot: float(slot**2) for slot in range(22)}, lists)
    assert_right(solve(params, 3, use_gluon)[0], params)


def test_a_nan_stays_with_the_request_that_has_it():
    params = sharing_params(SMALL, [(0, 1), (0, 2), (0, 3)], (40, 3, 3, 3), DEVICE)
    params.q[0], params.v_or_rope[params.indices[-1]] = torch.nan, torch.nan
    result, saved = solve(params, 2)
    assert saved and result[0].isnan().all() and result[2].isnan().all()
    assert_right(result[1:2], params.requests(1, 2))


def test_sharing_adds_little_to_the_error():
    params = sharing_params(SMALL, [(0, 1 + r) for r in range(8)], [900] + [60] * 8, DEVICE)
    plan = replace(eager_plan(SMALL.spec, 8, 1), sharing=None)
    unshared = selftest.run_poisoned(params, plan, KERNELS[-1])
    shared = solve(params, 6, members=8)[0]
    assert_splitting_costs_little(unshared, [shared], dense_decode_reference(params))


def test_sharing_may_change_under_one_graph():
    key, stretches = gqa(4, 1, 64), [400, 300, 9, 9, 9, 9]
    steps = {
        1_200: [(0, 2), (0, 3), (0, 4), (0, 5)],
        0: [(0, 2), (1, 3), (4,), (5,)],
        1_500: [(0, 1, 2), (0, 3), (0, 1, 4), (0, 5)],
        800: [(2,), (0, 3), (0, 4), (0, 5)],
    }
    decoder = DenseDecoder(key.spec, DEVICE, selftest=False, overrides=SHARING)
    plan = eager_plan(key.spec, 4, 3, members=16)
    buffers = MetadataBuffers(ints([0] * 5), ints([0] * 3_000), ints([-1] * at.table_size(4)))
    arguments = run_arguments(sharing_params(key, steps[0], stretches, DEVICE))
    out = torch.empty_like(arguments["q"])

    def step():
        decoder.run(decoder.prepare(plan, *buffers[:2], buffers=buffers), **arguments, out=out)

    replay = step
    if DEVICE == "cuda":
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay
    for saved, paths in steps.items():
        params, before = sharing_params(key, paths, stretches, DEVICE), int(decoder.key_counts[1])
        buffers.kv_indptr[:], buffers.kv_indices[: len(params.indices)] = (
            params.indptr,
            params.indices,
        )
        replay()
        assert_right(out, params)
        assert decoder.key_counts[1] - before == saved


def test_a_decoder_shares_unless_it_is_told_not_to_or_a_small_step_is_eager():
    decoder = DenseDecoder(SMALL.spec, DEVICE)
    steps = (8, True), (8, False), (64, False)
    assert [bool(plan_step(decoder, n, SMALL.spec, g).sharing) for n, g in steps] == [1, 0, 1]
    unshared = DenseDecoder(SMALL.spec, DEVICE, share_prefixes=False)
    assert not unshared.plan(8).sharing and len(unshared.scratch) < len(decoder.scratch)


@pytest.mark.full
def test_the_start_up_check_catches_a_search_that_shares_too_much(monkeypatch):
    def with_equal_lists(indptr, indices, *rest):
        launch_search(indptr, torch.zeros_like(indices), *rest)

    decoder = DenseDecoder(SMALL.spec, DEVICE, overrides=SHARING)
    decoder.check([SMALL])
    monkeypatch.setattr(selftest, "launch_search", with_equal_lists)
    with pytest.raises(Unsupported, match="sharing prefixes"):
        decoder.check([SMALL])
