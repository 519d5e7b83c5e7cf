"""Shares statuses between ranks, since only one rank of a replica answers requests.

They go through the key-value store that torch.distributed already has, on one node or many. A
collective would hang the server if one rank lacked the plugin, which is what we want to detect.
"""

from typing import Any

import torch.distributed as dist

from sglang_wavefill.status import KEY, RankStatus, ReplicaStatus

from .status import publisher


def share_with_peers() -> None:
    """Publish each later change of this rank's status to the other ranks."""
    if _world_size() > 1:
        publisher.status.rank = dist.get_rank()
        publisher.subscribers.append(_publish)


def replica_status() -> ReplicaStatus:
    """Return the latest status of every rank. One that has published none is `silent`."""
    return ReplicaStatus(ranks=[_fetch(rank) for rank in range(_world_size())])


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
