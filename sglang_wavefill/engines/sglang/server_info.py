"""Puts every rank's status in SGLang's `/server_info`.

Only one rank of a replica answers that request. The others leave their status in the key-value
store that torch.distributed already has. A collective would hang if one lacked the plugin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from ...log import one_line, warn_once
from ...status import KEY, RankStatus, ReplicaStatus
from ..board import board

ANSWER = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"


def publish_in_server_info() -> None:
    """Call it as the backend is built. The scheduler binds its request handlers after that."""
    HookRegistry.register(ANSWER, _add_status, HookType.AFTER)
    HookRegistry.apply_hooks()
    if dist.is_initialized() and dist.get_world_size() > 1:
        board.status.rank = dist.get_rank()
        board.readers.append(_leave)


def replica_status() -> ReplicaStatus:
    size = dist.get_world_size() if dist.is_initialized() else 1
    return ReplicaStatus(ranks=[_fetch(rank) for rank in range(size)])


@contextmanager
def _never_fatal() -> Iterator[None]:
    """These run in the scheduler's loop, and a status is not worth a server."""
    try:
        yield
    except (AttributeError, RuntimeError, ValueError) as error:
        warn_once(f"the status could not be published: {one_line(error)}")


@_never_fatal()
def _add_status(reply: Any, *_: object) -> None:
    reply.internal_state[KEY] = replica_status().model_dump(mode="json")


@_never_fatal()
def _leave(status: RankStatus) -> None:
    _store().set(f"{KEY}/{status.rank}", status.model_dump_json())


def _fetch(rank: int) -> RankStatus:
    if rank == board.status.rank:
        return board.status
    if not _store().check([f"{KEY}/{rank}"]):  # `get` would wait for it.
        return RankStatus(rank=rank)
    return RankStatus.model_validate_json(_store().get(f"{KEY}/{rank}"))


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store()
