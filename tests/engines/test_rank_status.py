"""Each rank's status reaches the one that answers, between real processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from sglang_wavefill.engines.common import counter, status
from sglang_wavefill.engines.sglang.http import SglangInfo
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import Route
from tests.ab.servers import free_port
from tests.helpers import c4, run_python

RANK = """
import sys, torch.distributed as dist
from sglang_wavefill.engines.common import peers
from sglang_wavefill.engines.common.status import publisher
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=3)
if rank != 2:  # Its node lacks the plugin.
    peers.share_with_peers()
    publisher.set_state("active", f"number {rank}")
dist.barrier()
if rank == 0:
    print(peers.replica_status().model_dump_json())
dist.barrier()
"""


@pytest.mark.full
def test_a_rank_without_the_plugin_is_seen_and_hangs_nothing():
    port = free_port()
    with ThreadPoolExecutor(3) as pool:
        done, *_ = pool.map(
            lambda rank: run_python("-c", RANK, rank, port, GLOO_SOCKET_IFNAME="lo"), range(3)
        )
    replica = json.loads(done.stdout.splitlines()[-1])
    # Under data-parallel attention, one replica answers once for each of its groups.
    info = SglangInfo(internal_states=[{"wavefill": replica}] * 2)
    assert [rank.detail for rank in info.ranks[:2]] == ["number 0", "number 1"]
    assert len(info.ranks) == 3 and info.problem.startswith("rank 2 is silent")


def test_every_replica_must_use_wavefill():
    def replica(pid):
        return {"wavefill": {"ranks": [{"state": "active", "host": "a", "pid": pid}]}}

    info = SglangInfo(internal_states=[replica(1), replica(2)])
    assert len(info.ranks) == 2 and info.problem is None
    assert "silent" in SglangInfo(internal_states=[replica(1), {}]).problem


def test_the_status_is_bounded_and_survives_its_subscribers(caplog):
    own = status.StatusPublisher()
    own.subscribers.append(Mock(side_effect=RuntimeError("the store is gone")))
    for batch in range(1, 2 * status.MAX_BATCH_SIZES):
        own.set_plans(batch, [plan_sparse(GPUS["h100"], c4(16), batch)])
    assert len(own.status.plans) == status.MAX_BATCH_SIZES
    assert caplog.text.count("the status could not be published") == 1


@pytest.fixture
def counts(monkeypatch):
    """A function that counts steps, each given as its noted routes, in a model of two kinds."""
    monkeypatch.setattr(counter, "publisher", own := status.StatusPublisher())

    def count(*steps):
        step_counter = counter.StepCounter()
        for notes in steps:
            for kind, route in notes:
                step_counter.note(kind, route, kinds=2)
            step_counter.end_step(3, "other")
        step_counter.publish()
        return own.status.steps

    return count


def test_a_step_is_ours_only_if_every_call_of_every_kind_was(counts):
    ours, stock = Route(True, ""), Route(False, "slower")
    both = [("full", ours), ("window", ours)]
    counted = counts(both, both[:1], [("full", stock), *both], [*both, ("full", stock)], [])
    assert [(each.route, each.reason, each.steps) for each in counted] == [
        ("ours", "", 1), ("partly", "other", 1), ("partly", "routed", 2), ("stock", "other", 1),
    ]  # fmt: skip


def test_the_reasons_are_bounded_and_no_step_is_lost(counts):
    counted = counts(*([("full", Route(False, f"slower at batch {n}"))] for n in range(500)))
    assert len(counted) == counter.MAX_DETAILED_OUTCOMES + 1
    assert sum(each.tokens for each in counted) == 1_500
