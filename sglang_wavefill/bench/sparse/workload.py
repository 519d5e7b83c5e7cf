"""The inputs on which sparse kernels are checked and timed."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from ...decode.sparse.decoder import SparseDecoder
from ...decode.sparse.synthetic import SM_SCALE, ListShape, Problem, random_problem
from ...decode.verdict import relative_error
from ...planner.grid import Grid
from ...planner.layers import DSA_RATIO, TOKEN_BYTES, Contexts, Layer
from ..timing import LAYERS, Call, copies_for
from .rivals import Attend

# SGLang's page sizes, by compress ratio.
PAGE_SIZES = {0: 256, 4: 64, 128: 2, DSA_RATIO: 64}


@dataclass(frozen=True)
class Case:
    layer: Layer
    batch: int
    contexts: Contexts
    """The longest request is the first."""
    tokens: int = 1
    """Of each request. In a verify each has its own lists, which here name the same keys."""

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    def lists(self) -> list[ListShape]:
        contexts = [self.contexts.longest] + [self.contexts.most] * (self.batch - 1)
        window, extra = zip(*map(self.layer.keys_at, contexts), strict=True)
        lists = [ListShape(PAGE_SIZES[0], self.layer.window, window)] if self.layer.window else []
        if self.layer.ratio:
            lists.append(ListShape(PAGE_SIZES[self.layer.ratio], self.layer.capacity, extra))
        return lists

    @property
    def key_bytes(self) -> int:
        return sum(sum(shape.lengths) for shape in self.lists()) * TOKEN_BYTES[self.layer.layout]

    def __str__(self) -> str:
        layer, (most, longest, _) = self.layer, self.contexts
        return (
            f"{layer.kind} at {layer.heads} heads, batch {self.batch}, {most} to {longest} tokens"
        )


class Workload:
    """One step's lists, with pages of its own for each layer that is timed."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        problem = random_problem(case.layer.heads, case.lists(), device, layout=case.layer.layout)
        self.problem = problem = _for_each_token(problem, case.tokens)
        copies = copies_for(case.key_bytes)
        self._layers = [problem.caches] + [
            tuple(replace(cache, pages=cache.pages.clone()) for cache in problem.caches)
            for _ in range(copies - 1)
        ]
        self._checked = sorted({0, case.rows // 3, 2 * case.rows // 3, case.rows - 1})
        self._reference = problem.requests(self._checked).reference()

    def ours(self, decoder: SparseDecoder, grid: Grid) -> Attend:
        """As in a server, the schedule is made once and serves every layer."""
        problem = self.problem
        decoder.schedule(grid, problem.caches)
        return lambda caches: decoder.decode(grid, problem.q, caches, problem.sinks, SM_SCALE, True)

    def error_of(self, attend: Attend) -> float:
        return relative_error(attend(self.problem.caches)[self._checked], self._reference)

    def calls(self, attend: Attend) -> list[Call]:
        return [partial(attend, self._layers[i % len(self._layers)]) for i in range(LAYERS)]


def _for_each_token(problem: Problem, tokens: int) -> Problem:
    """A request's tokens have its query with the columns rotated, so that their results differ."""
    repeated = problem.requests([row // tokens for row in range(len(problem.q) * tokens)])
    queries = torch.stack([problem.q.roll(token, -1) for token in range(tokens)], 1)
    return replace(repeated, q=queries.flatten(0, 1))
