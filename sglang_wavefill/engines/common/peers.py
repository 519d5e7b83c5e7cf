"""Lets the ranks of a replica share their statuses, and agree on what they will all run.

Both go through the key-value store that torch.distributed already has, on one node or many. A
collective would hang the server if one rank lacked the plugin, which is what we want to detect.
"""

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from sglang_wavefill.status import KEY, RankStatus, ReplicaStatus

from .status import publisher

SILENCE_SECONDS = 120.0
"""A rank that has not begun its proposal this long after ours is taken to lack the plugin."""
POLL_SECONDS = 0.05


def share_with_peers() -> None:
    """Publish each later change of this rank's status to the other ranks."""
    if _world_size() > 1:
        publisher.status.rank = dist.get_rank()
        publisher.subscribers.append(_publish)


def replica_status() -> ReplicaStatus:
    """Return the latest status of every rank. One that has published none is `silent`."""
    return ReplicaStatus(ranks=[_fetch(rank) for rank in range(_world_size())])


def announce(topic: str) -> None:
    """Tell the other ranks that this one will `agree`, however late it comes to that."""
    if _world_size() > 1:
        _store().set(_keys(topic, "begun")[dist.get_rank()], "")


def agree(topic: str, propose: Callable[[], dict[str, str]]) -> dict[str, str]:
    """Return the items that every rank proposed. All ranks get the same answer.

    A rank that proposes nothing waits for no other. One that has begun `propose` is waited for
    however long it compiles.
    """
    if _world_size() == 1:
        return propose()
    store, rank, verdict = _store(), dist.get_rank(), f"{KEY}/{topic}"
    begun, done = _keys(topic, "begun"), _keys(topic, "done")
    announce(topic)
    proposal: dict[str, str] = {}
    try:
        proposal = propose()
    finally:
        store.set(done[rank], json.dumps(proposal))

    deadline = time.monotonic() + SILENCE_SECONDS
    while proposal and not store.check(done) and not store.check([verdict]):
        if time.monotonic() > deadline and not store.check(begun):
            break
        time.sleep(POLL_SECONDS)
    common = set(proposal.items()) if store.check(done) else set()
    for key in done if common else ():
        common &= json.loads(store.get(key)).items()
    # The first verdict stands, so a rank that comes late cannot contradict one that gave up on it.
    return dict(json.loads(store.compare_set(verdict, "", json.dumps(sorted(common)))))


def _keys(topic: str, stage: str) -> list[str]:
    """Return the key that each rank sets as it reaches a stage of an agreement."""
    return [f"{KEY}/{topic}/{stage}/{rank}" for rank in range(_world_size())]


def _publish(status: RankStatus) -> None:
    _store().set(f"{KEY}/{status.rank}", status.model_dump_json())


def _fetch(rank: int) -> RankStatus:
    if rank == publisher.status.rank:
        return publisher.status
    if not _store().check([f"{KEY}/{rank}"]):  # `get` would wait for it.
        return RankStatus(rank=rank)
    return RankStatus.model_validate_json(_store().get(f"{KEY}/{rank}"))


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
