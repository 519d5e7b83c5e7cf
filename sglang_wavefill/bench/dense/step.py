"""One dense step's tensors, in pages as a server holds them, for our kernel and the stock ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.dense.arguments import as_slots, paging_of
from sglang_wavefill.ops.dense.params import DenseParams, latent_and_rope
from sglang_wavefill.ops.dense.reference import dense_decode_reference, full_rows
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.race.base import EngineName
from sglang_wavefill.race.dense import Serving

from .mixes import Mix

LOGIT_CAP = 50.0  # This is Gemma 2's.
MAX_TABLE_ENTRIES = 1 << 25  # Split heuristics stop changing long before a table is this large.
MAX_PARTIALS_BYTES = 2 << 30
FILL_ELEMENTS = 1 << 25


class Cache(NamedTuple):
    """A layer's `[pages, page size, kv heads, dim]`. MLA's `v` is the start of each row of `k`."""

    k: Tensor
    v: Tensor


Attend = Callable[[Cache], Tensor]


@dataclass(frozen=True)
class Step:
    """The inputs of `LAYERS` layers, which differ only in their caches. All scales are 1."""

    spec: DenseSpec
    serving: Serving
    q: Tensor
    """`[batch * tokens, heads, dim]`, with MLA's RoPE columns last."""
    table: Tensor
    """The int32 `[batch, pages]` of each request's pages, as wide as the longest needs."""
    contexts: Sequence[int]
    """Each request's tokens, with its drafts and with any that its window has left behind."""
    caches: Sequence[Cache]
    """Those that the layers cycle through."""
    sinks: Tensor | None = None
    partials_bytes: int | None = None
    """A limit on a stock kernel's partial results."""

    @property
    def batch(self) -> int:
        return len(self.contexts)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.serving.dtype)  # type: ignore[no-any-return]

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.caches[0].k.dtype

    @property
    def scale(self) -> float:
        return float(self.spec.dim**-0.5)

    @property
    def cap(self) -> float:
        return LOGIT_CAP * self.serving.capped

    @property
    def window_size(self) -> tuple[int, int]:
        """The window as FlashAttention takes it."""
        return self.spec.window - 1, 0 if self.spec.window else -1

    @cached_property
    def unscaled(self) -> Tensor:
        return self.q.new_ones((), dtype=torch.float32)

    @cached_property
    def lengths(self) -> Tensor:
        return self.table.new_tensor(self.contexts)

    @cached_property
    def query_bounds(self) -> Tensor:
        return bounds_of(torch.full_like(self.lengths, self.spec.tokens))

    @cached_property
    def graph_table(self) -> Tensor:
        """The table as a graph has it, as wide as the context limit. Kernels split by that."""
        pages = ceil_div(self.serving.context_limit, self.serving.page_size)
        spare = min(pages, MAX_TABLE_ENTRIES // self.batch) - self.table.shape[1]
        return pad(self.table, (0, max(spare, 0)))

    @cached_property
    def starts(self) -> Tensor:
        """The position of the first key that any of each request's tokens attends to."""
        return self.table.new_tensor([n - self.spec.keys_at(n) for n in self.contexts])

    @cached_property
    def lists(self) -> tuple[Tensor, Tensor]:
        """The `indptr` and `indices` of the keys that are attended to."""
        return self.slots_between(self.starts, self.lengths)

    def slots_between(self, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `indptr` and `indices` of each request's keys between two positions."""
        indptr, paging = bounds_of(stops - starts), paging_of(self.caches[0].k)
        request = torch.repeat_interleave(indptr.diff().long())
        position = torch.arange(len(request), device=indptr.device) + (stops - indptr[1:])[request]
        page = self.table[request, position // self.serving.page_size]
        token = position % self.serving.page_size
        return indptr, (page * paging.page_stride + token * paging.token_stride).int()

    def draft_mask(self, lengths: Tensor) -> Tensor:
        """Return a chain's flattened `[tokens, length]` masks, over lists of these lengths."""
        tokens = self.spec.tokens
        own = lengths[:, None, None] + torch.arange(-tokens, 0, device=lengths.device)[:, None]
        keys = torch.arange(int(lengths.max()), device=lengths.device)
        seen = keys <= own
        if self.spec.window:
            seen &= keys > own - self.spec.window
        return seen.masked_select(keys < lengths[:, None, None])

    def new_out(self) -> Tensor:
        return self.q.new_empty(*self.q.shape[:2], self.spec.v_dim, dtype=self.dtype)

    def splits_that_fit(self, splits: int) -> int:
        """Halve a stock kernel's splits until their float32 results fit.

        That takes a batch so large that it needs no splitting, so stock loses only idle CTAs.
        """
        split_bytes = 4 * len(self.q) * self.spec.heads * self.spec.v_dim
        while self.partials_bytes and splits > 2 and splits * split_bytes > self.partials_bytes:
            splits //= 2
        return splits

    def calls(self, attend: Attend) -> list[Call]:
        return [partial(attend, self.caches[i % len(self.caches)]) for i in range(LAYERS)]

    def error_of(self, attend: Attend) -> float:
        """Return the relative error of the last request, which any wrong offset would reach."""
        result = attend(self.caches[0])[-self.spec.tokens :]
        return relative_error(result, self._last_reference)

    @cached_property
    def _last_reference(self) -> Tensor:
        spec, q, (k, v) = self.spec, self.q.to(self.dtype), map(as_slots, self.caches[0])
        operands: tuple[Tensor, Tensor | None, Tensor, Tensor] = q, None, k, v
        if spec.mla:
            operands = *latent_and_rope(q, spec.v_dim), *latent_and_rope(k, spec.v_dim)
        params = DenseParams(
            *operands, *self.lists, self.scale, cap=self.cap or None, sinks=self.sinks,
            tokens=spec.tokens, window=spec.window,
        )  # fmt: skip
        return dense_decode_reference(params.requests(self.batch - 1, self.batch))


Baseline = Callable[[Step], Attend]
"""Does a stock kernel's once-per-step planning, which is not timed, and returns a layer's call."""


def random_step(
    spec: DenseSpec, serving: Serving, engine: EngineName, mix: Mix, device: torch.device
) -> Step:
    """Return a seeded step on shuffled pages. `mix` may share one prefix, of whole pages."""
    generator = torch.Generator(device).manual_seed(0)
    dtype, cache_dtype = getattr(torch, serving.dtype), getattr(torch, serving.cache_dtype)
    normal = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    contexts = mix.lengths()
    table, pages = _shuffled_table(spec, contexts, mix.shared, serving.page_size, generator)
    copies = copies_for(pages * serving.page_size * spec.kv_heads * spec.key_bytes)

    def pool(dim: int) -> Tensor:
        rows = torch.empty(
            copies, pages, serving.page_size * spec.kv_heads, dim, dtype=cache_dtype, device=device
        )
        for part in rows.view(-1).split(FILL_ELEMENTS):
            part.copy_(normal(len(part)))
        if serving.heads_first:
            return rows.view(copies, pages, spec.kv_heads, -1, dim).transpose(2, 3)
        return rows.view(copies, pages, -1, spec.kv_heads, dim)

    if spec.mla:
        keys = pool(spec.dim)
        values = keys[..., : spec.v_dim]
    elif engine == "vllm":  # It keeps each head's key and value side by side.
        keys, values = latent_and_rope(pool(spec.dim + spec.v_dim), spec.dim)
    else:
        keys, values = pool(spec.dim), pool(spec.v_dim)
    q = normal(len(contexts) * spec.tokens, spec.heads, spec.dim)
    sinks = normal(spec.heads).to(getattr(torch, each)) if (each := serving.sinks_dtype) else None
    return Step(
        spec, serving, q.to(cache_dtype) if serving.narrow_q else q, table, contexts,
        [*map(Cache, keys, values)], sinks, MAX_PARTIALS_BYTES,
    )  # fmt: skip


def step_of(spec: DenseSpec, serving: Serving, layers: Sequence[DenseParams]) -> Step:
    """Return the step of these layers' parameters, whose lists must follow whole pages."""
    first, paged = layers[0], partial(in_pages, page_size=serving.page_size)
    q = first.q if first.q_rope is None else full_rows(first.q, first.q_rope)
    caches = [
        Cache(paged(full_rows(each.k, each.v_or_rope) if spec.mla else each.k), paged(each.values))
        for each in layers
    ]
    table = page_table_of(first, serving.page_size)
    return Step(spec, serving, q, table, first.indptr.diff().tolist(), caches)


def _shuffled_table(
    spec: DenseSpec, contexts: Sequence[int], shared: int, page_size: int,
    generator: torch.Generator,
) -> tuple[Tensor, int]:  # fmt: skip
    """Return the table and the count of pages. Page 0 stands for all that no token attends to."""
    device, common = generator.device, shared // page_size
    spans = [
        (max((n - spec.keys_at(n)) // page_size, common), ceil_div(n, page_size)) for n in contexts
    ]
    count = common + sum(stop - start for start, stop in spans)
    pages = 1 + torch.randperm(count, generator=generator, device=device, dtype=torch.int32)
    columns = torch.arange(ceil_div(max(contexts), page_size), device=device)
    starts, stops = torch.tensor(spans, device=device).split(1, dim=1)
    table = pages.new_zeros(len(contexts), len(columns))
    table[:, :common] = pages[:common]
    table[(columns >= starts) & (columns < stops)] = pages[common:]
    return table, count + 1


def bounds_of(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0), (1, 0)).int()


def in_pages(cache: Tensor, page_size: int) -> Tensor:
    return cache.view(-1, page_size, *cache.shape[1:])


def page_table_of(params: DenseParams, page_size: int) -> Tensor:
    """Return the int32 `[batch, pages]` table of the lists, as wide as the longest needs."""
    lists = params.indices.split(params.indptr.diff().tolist())
    rows = [slots[::page_size] // page_size for slots in lists]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def page_lists(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table in FlashInfer's form: CSR lists of pages, and the tokens in each last page."""
    counts = (lengths + page_size - 1) // page_size
    pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    return bounds_of(counts), pages, (lengths - 1) % page_size + 1
