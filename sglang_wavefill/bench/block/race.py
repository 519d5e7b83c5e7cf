"""Races one piece of the fused block against its stock sequence."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from torch import Tensor

from sglang_wavefill.bench.racing import RaceAt, RaceBench
from sglang_wavefill.bench.runner import BASELINE_TOLERANCE, require_right
from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.ops.block.config import KernelConfig, candidate_configs, default_config
from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.params import ProjectionWeights, Weights
from sglang_wavefill.ops.block.plan import PiecePlan
from sglang_wavefill.ops.block.reference import piece_reference, random_inputs, random_weights
from sglang_wavefill.ops.block.spec import ProjectionSpec, input_kind
from sglang_wavefill.ops.common.selftest import TOLERANCE, relative_error
from sglang_wavefill.planner.plan import FORCED
from sglang_wavefill.race.block import BlockRace
from sglang_wavefill.tables.entries.base import stock_wins
from sglang_wavefill.tables.entries.block import PieceEntry

from .baselines import load_piece, stock_piece
from .sequence import Loaded, Piece

ALONE = "alone"  # It names the times. A piece reads no context.
# Our time is charged this much more, because a step overlaps launches that the timer keeps apart.
MARGIN = 0.05


def prepare(race: BlockRace, bench: RaceBench) -> RaceAt:
    spec, seeded = race.spec, random_weights(race.spec, bench.device)
    # Rows are independent, so one reference serves every count.
    inputs = random_inputs(spec, seeded, max(race.batches))
    reference = piece_reference(spec, seeded, *inputs)
    lost: dict[int, bool] = {}

    def checked(pieces: Sequence[Piece], rows: int, who: str, tolerance: float) -> list[Call]:
        """Return a call for each layer, once the first has matched the reference."""
        own = [each[:rows].clone() for each in inputs]  # Stock's RoPE works in place.
        for result, exact in zip(pieces[0](*own), reference, strict=False):
            require_right(who, _error(result, exact[:rows]), tolerance, f"{rows} rows")
        return [partial(piece, *own) for piece in islice(cycle(pieces), LAYERS)]

    def race_at(rows: int) -> PieceEntry:
        entry = partial(PieceEntry, piece=spec, batch=rows, stock=race.stock)
        usual = default_config(spec, rows, bench.gpu.sms)
        # Our time grows faster with the rows than stock's.
        if not bench.thorough and any(loses for fewer, loses in lost.items() if fewer < rows):
            return entry(tile=usual, use_stock=True, us={}, stock_us={})

        # The weights are made anew, or the pieces' races would together hold gigabytes.
        weights = random_weights(spec, bench.device)
        layers = [_load(race, deepcopy(weights)) for _ in range(copies_for(spec.weight_bytes))]
        calls: dict[KernelConfig | None, list[Call]] = {
            None: checked([each.stock for each in layers], rows, "stock", BASELINE_TOLERANCE)
        }
        for tile in candidate_configs(spec, rows) if bench.thorough else [usual]:
            plan = PiecePlan(bench.gpu, spec, rows, tile, FORCED)
            ours = [partial(run_piece, plan, each.weights) for each in layers]
            calls[tile] = checked(ours, rows, "our kernel", TOLERANCE)

        times = bench.in_turns(calls)
        best = min(filter(None, times), key=times.__getitem__)
        us, stock_us = {ALONE: times[best]}, {ALONE: times[None]}
        lost[rows] = stock_wins({ALONE: 1}, us, stock_us, MARGIN * times[best])
        return entry(tile=best, use_stock=lost[rows], us=us, stock_us=stock_us)

    return race_at


def _load(race: BlockRace, weights: Weights) -> Loaded:
    """Load a piece into its engine, with only as much of its sequence as a step waits for."""
    spec = race.spec
    if race.engine != "sglang" or spec.kind != input_kind(128):
        return load_piece(race.stock, spec, weights)
    # SGLang hides all of a C128 layer's compressor behind the query's launches.
    assert isinstance(spec, ProjectionSpec) and isinstance(weights, ProjectionWeights)
    wqkv_a, its_own = replace(spec, linears=spec.linears[:1]), weights.matrices[:1]
    return Loaded(weights, stock_piece(race.stock, wqkv_a, weights._replace(matrices=its_own)))


def _error(result: Tensor, exact: Tensor) -> float:
    return relative_error(result.cpu().reshape_as(exact), exact)
