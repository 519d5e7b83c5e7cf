"""Shows each rank the others' statuses, since only one rank of a replica answers requests.

They go through the key-value store that torch.distributed already has, on one node or many. A
collective would hang the server if one rank lacked the plugin, which is what we want to detect.
"""

from typing import Any

import torch.distributed as dist

from sglang_wavefill.status import KEY, RankStatus, ReplicaStatus

from .status import publisher


def share_with_peers() -> None:
    if _ranks() > 1:
        publisher.status.rank = dist.get_rank()
        publisher.subscribers.append(_leave)


def replica_status() -> ReplicaStatus:
    return ReplicaStatus(ranks=[_fetch(rank) for rank in range(_ranks())])


def _leave(status: RankStatus) -> None:
    _store().set(f"{KEY}/{status.rank}", status.model_dump_json())


def _fetch(rank: int) -> RankStatus:
    if rank == publisher.status.rank:
        return publisher.status
    if not _store().check([f"{KEY}/{rank}"]):  # `get` would wait for it.
        return RankStatus(rank=rank)
    return RankStatus.model_validate_json(_store().get(f"{KEY}/{rank}"))


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
