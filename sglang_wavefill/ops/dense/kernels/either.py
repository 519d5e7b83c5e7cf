"""One launch for a step that may share prefixes: the narrow kernel's work, or else the tall one's.

A graph cannot know which a step needs. Two launches, one of them idle, would cost each layer 1 to
3 µs. So each CTA has the tall kernel's warps and shared memory, and first lends them to *teams*.
A team does just what a CTA of the narrow kernel would. A step that shares has an empty ordinary
schedule, so its teams end at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.scheduler import MAX_PARTITIONS

from .common import UNSPECIALISED
from .items import Work, start_shared_work
from .mma import attend_narrow
from .tall import attend_tall


@gluon.jit(do_not_specialize=UNSPECIALISED)
def dense_either(
    q: gl.tuple, q_rope: gl.tuple, k: gl.tuple, v_or_rope: gl.tuple, slots: gl.tensor,
    indptr: gl.tensor, indices: gl.tensor, schedule: gl.tensor,
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple,
    scale: gl.tensor, cap: gl.tensor, v_scale: gl.tensor, live_scales: gl.tuple, window: gl.tensor,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr,
    DIM: gl.constexpr, V_OR_ROPE_DIM: gl.constexpr, SCRATCH_ROWS: gl.constexpr,
    BLOCK_H: gl.constexpr, TILE: gl.constexpr, STAGES: gl.constexpr,
    WARPS: gl.constexpr, REGISTERS: gl.constexpr, WGMMA: gl.constexpr,
    TEAMS: gl.constexpr, TEAM_BLOCK_H: gl.constexpr, TEAM_TILE: gl.constexpr,
    TEAM_STAGES: gl.constexpr, TEAM_WARPS: gl.constexpr, TEAM_REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    """Attend with one KV head, which is the grid's first axis."""
    inputs = q, q_rope, k, v_or_rope, slots, indptr, indices, schedule
    layer = inputs, (sinks, out, lse, scratch), (scale, cap, v_scale, live_scales, window)
    # Triton needs as many workers here as the tall kernel has, though some may get no team.
    WORKERS: gl.constexpr = WARPS // TEAM_WARPS
    # Gluon cannot join lists that hold constants, so -1 stands for the default partition.
    shared, span, first, end = gl.warp_specialize(
        [
            (start_shared_work, (schedule,)) if team < 0 else (
                _attend_as_team,
                (layer, team, TEAMS, (HEADS, GROUP, TOKENS, DIM, V_OR_ROPE_DIM, SCRATCH_ROWS),
                 (TEAM_BLOCK_H, TEAM_TILE, TEAM_STAGES)),
            )
            for team in (-1, 0, 1, 2, 3)[: WORKERS + 1]
        ],
        [TEAM_WARPS] * WORKERS, [TEAM_REGISTERS] * WORKERS,
    )  # fmt: skip
    if shared & (first < end):
        attend_tall(
            layer, Work(gl.to_tensor(True), span, first, end),
            HEADS, GROUP, TOKENS, DIM, V_OR_ROPE_DIM, SCRATCH_ROWS,
            BLOCK_H, TILE, STAGES, WARPS, REGISTERS, WGMMA,
        )  # fmt: skip


@gluon.jit
def _attend_as_team(
    layer: gl.tuple, TEAM: gl.constexpr, TEAMS: gl.constexpr, shape: gl.tuple, config: gl.tuple
) -> None:
    # An SM's second CTA starts with its other teams, whose warps have other schedulers.
    turn = (TEAM + 2 * gl.program_id(1) // gl.num_programs(1) * (TEAMS // 2)) % TEAMS
    partition = turn * gl.num_programs(1) + gl.program_id(1)
    if TEAM < TEAMS and partition < MAX_PARTITIONS:
        attend_narrow(layer, partition, *shape, *config)
