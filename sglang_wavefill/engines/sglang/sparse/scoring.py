"""Runs the engine's own indexer, with our kernel in place of the function that scores its keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....decode.indexer.scorer import Scorer
from ....errors import Unsupported
from ....planner.indexer import Indexer
from ....planner.routing import Route
from ....settings import Settings
from ...fallback import fall_back_in_indexer
from .indexers import shapes_of, sharing
from .steps import Steps


class Operands(NamedTuple):
    """As the engine holds them, with a row of each but `pages` for every token."""

    q: Tensor
    pages: Tensor
    weights: Tensor
    lengths: Tensor
    page_table: Tensor
    columns: int


@dataclass(frozen=True)
class CallSite:
    """The function that the engine looks up at each call, and how to read its arguments."""

    module: ModuleType
    name: str
    operands: Callable[..., Operands]
    indexer: Indexer
    """For one token to a request."""

    def indexers(self, steps: Steps) -> list[Indexer]:
        return shapes_of(self.indexer, steps.verified_tokens)


class Scoring:
    def __init__(self, scorer: Scorer, site: CallSite, steps: Steps, settings: Settings) -> None:
        self.scorer, self._site, self._steps, self._settings = scorer, site, steps, settings
        self.indexers = site.indexers(steps)

    def describe(self) -> str:
        heads = self._site.indexer.heads
        return f"indexer for {heads} heads, checked to {self.scorer.checked_error:.1e}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, indexer: Callable[[], Any], forward_batch: Any) -> Any:
        """Prefill and draft models use the same function, so it is ours only during `indexer`."""
        module, name = self._site.module, self._site.name
        stock, reached = getattr(module, name), False

        def score(*args: Any, **options: Any) -> Any:
            nonlocal reached
            reached = True
            try:
                if (logits := self._logits(forward_batch, args, options)) is not None:
                    return logits
            except Unsupported as error:
                fall_back_in_indexer(f"a call cannot be served: {error}", self._settings)
            return stock(*args, **options)

        setattr(module, name, score)
        try:
            result = indexer()
        finally:
            setattr(module, name, stock)
        if not reached:
            fall_back_in_indexer(f"SGLang did not score with {name}", self._settings)
        return result

    def _logits(self, forward_batch: Any, args: Any, options: Any) -> Tensor | None:
        """`None` where the plan routes this batch to stock."""
        try:
            q, pages, weights, lengths, page_table, columns = self._site.operands(*args, **options)
        except TypeError:
            raise Unsupported(f"this SGLang's {self._site.name} takes other arguments") from None
        if len(q) == 0:
            return None
        shape = self._steps.shape(forward_batch, len(q))
        indexer = sharing(self._site.indexer, shape.tokens)
        plan = self.scorer.plan(indexer, len(q) // indexer.tokens)
        try:
            if not plan.route.ours:
                return None
            # A request's last token is the one whose row must list all of its pages.
            requests = page_table[indexer.tokens - 1 :: indexer.tokens]
            return self.scorer.logits(
                plan, q, pages.flatten(1), weights, lengths.flatten(), requests, columns
            )
        except Unsupported as error:
            plan = replace(plan, route=Route(False, str(error)))
            raise
        finally:
            self._steps.log.note(shape, indexer.kind, plan)
