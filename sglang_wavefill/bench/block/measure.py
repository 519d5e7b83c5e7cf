"""Measures the fused block: each piece and their chain, beside stock and the read floor."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.bench.results import OURS
from sglang_wavefill.bench.runner import BenchmarkRunner
from sglang_wavefill.bench.timing import LAYERS, Call
from sglang_wavefill.ops.block.config import candidate_configs
from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.params import Weights
from sglang_wavefill.ops.block.plan import PiecePlan, plan_block
from sglang_wavefill.ops.block.reference import piece_reference, random_inputs, random_weights
from sglang_wavefill.ops.block.selftest import rms_error
from sglang_wavefill.ops.block.spec import HEAD_DIM, HyperConnectionSpec, PieceSpec
from sglang_wavefill.ops.common.selftest import relative_error, running
from sglang_wavefill.race.block import FUSED_MHC
from sglang_wavefill.settings import Settings

from .baselines import stock_piece
from .results import BlockRow, TileTrial
from .sequence import Piece

# The timer keeps calls apart, so only in a chain can a piece load weights during the one before.
CHAIN = "chain"
LINKS = (HyperConnectionSpec.kind, "wqkv_a", "wq_b", "wo_a", "wo_b")
# A kernel is ours, a stock sequence or the reference. It binds a piece to its weights.
Kernel = Callable[[PieceSpec, Weights], Piece]


@dataclass(frozen=True)
class Case:
    """One of a rank's pieces, or their chain, at one number of rows."""

    pieces: Sequence[PieceSpec]
    name: str
    rows: int

    @property
    def kinds(self) -> Sequence[str]:
        if self.name != CHAIN:
            return [self.name]
        return [self.spec(link).kind for link in LINKS]

    def spec(self, kind: str) -> Any:
        """Return the piece of this kind, or else its variant for a compress ratio."""
        return next(spec for spec in self.pieces if spec.kind.endswith(kind))

    def __str__(self) -> str:
        return f"{self.name} at {self.rows} rows"


class Workload:
    """One case's inputs, with a copy of its weights for each layer that is timed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.specs = case, [*map(case.spec, case.kinds)]
        weights = [random_weights(spec, device) for spec in self.specs]
        self._layers = [weights, *(deepcopy(weights) for _ in range(LAYERS - 1))]
        inputs = {
            spec.kind: random_inputs(spec, each, case.rows)
            for spec, each in zip(self.specs, weights, strict=True)
        }
        self._inputs = inputs[case.kinds[0]]
        if case.name == CHAIN:
            _, positions = inputs["wo_a"]
            self._inputs += (positions,)
        self._seen: dict[Kernel, list[Tensor]] = {}
        self._reference = self._results(lambda *piece: partial(piece_reference, *piece))

    def error_of(self, kernel: Kernel) -> float:
        pairs = zip(self._results(kernel), self._reference, strict=True)
        return max(relative_error(result.view_as(exact), exact) for result, exact in pairs)

    def rms_error_of(self, kernel: Kernel) -> float:
        return rms_error(self._results(kernel), self._reference)

    def calls(self, kernel: Kernel) -> list[Call]:
        inputs = self._fresh_inputs()
        return [partial(self._bind(kernel, weights), *inputs) for weights in self._layers]

    def _results(self, kernel: Kernel) -> list[Tensor]:
        if kernel not in self._seen:
            results = self._bind(kernel, self._layers[0])(*self._fresh_inputs())
            self._seen[kernel] = [result.cpu() for result in results]
        return self._seen[kernel]

    def _fresh_inputs(self) -> list[Tensor]:
        return [each.clone() for each in self._inputs]  # Stock's RoPE works in place.

    def _bind(self, kernel: Kernel, weights: Sequence[Weights]) -> Piece:
        pieces = [*map(kernel, self.specs, weights)]
        if self.case.name == CHAIN:
            return partial(_run_chain, pieces, self.case.spec("wq_b").inputs)
        return pieces[0]


def _run_chain(pieces: Sequence[Piece], q_rank: int, *inputs: Tensor) -> Sequence[Tensor]:
    """Run the `LINKS` on each other's outputs. Attention is left out, so `wo_a` is given q."""
    connect, wqkv_a, wq_b, wo_a, wo_b = pieces
    *streams, positions = inputs
    *_, x = connect(*streams)
    q_and_kv, *_ = wqkv_a(x)
    q, *_ = wq_b(q_and_kv[:, :q_rank])
    return wo_b(*wo_a(q, positions))


def _ours(plans: Mapping[str, PiecePlan]) -> Kernel:
    def run(plan: PiecePlan, weights: Weights, *inputs: Tensor) -> Sequence[Tensor]:
        with running(f"{plan.label} at {plan.config}"):
            return run_piece(plan, weights, *inputs)

    return lambda spec, weights: partial(run, plans[spec.kind], weights)


class BlockBench(BenchmarkRunner):
    """Times each piece at the tile that its plan has, whatever its route."""

    def __init__(self, settings: Settings, baselines: Sequence[str]) -> None:
        super().__init__(settings, baselines)
        self._setting, self._chosen = settings.fused_block, baselines

    def measure(self, case: Case, sweep: bool) -> BlockRow:
        block = plan_block(self.gpu, case.pieces, case.rows, self._setting)
        plans, workload = {plan.label: plan for plan in block.pieces}, Workload(case, self.device)
        connects = HyperConnectionSpec.kind in case.kinds
        self.baselines = [name for name in self._chosen if connects or name != FUSED_MHC]
        kernels = {OURS: _ours(plans)} | {n: partial(stock_piece, n) for n in self.baselines}

        def provider(name: str) -> tuple[Callable[[], float], list[Call]]:
            return partial(workload.error_of, kernels[name]), workload.calls(kernels[name])

        timed = self.run_case(provider, sum(spec.weight_bytes for spec in workload.specs), case)
        errors = {name: workload.rms_error_of(kernels[name]) for name in timed.relative_error}
        plan = plans.get(case.name)
        return BlockRow(
            piece=case.name, batch=case.rows,
            heads=case.spec("wq_b").linears[0].outputs // HEAD_DIM,
            hidden=case.spec("wqkv_a").inputs,
            tile=plan.config if plan else None, route=plan.route.name if plan else None,
            rms_error={name: float(f"{error:.3g}") for name, error in errors.items()},
            sweep=self._time_other_tiles(workload, plan) if plan and sweep else [],
            **dict(timed),
        )  # fmt: skip

    def _time_other_tiles(self, workload: Workload, plan: PiecePlan) -> list[TileTrial]:
        trials = []
        for tile in candidate_configs(plan.spec, plan.batch):
            kernel, name = (
                _ours({plan.label: replace(plan, config=tile)}),
                f"{plan.label} at {tile}",
            )
            if tile != plan.config and (us := self.time_or_skip(workload, kernel, name)):
                trials.append(TileTrial(tile=tile, us=us))
        return trials
