"""Small calls of the public API, with answers from plain torch in float64."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from sglang_wavefill import DenseSpec, SparseCache, SparseSpec, pack_pages
from sglang_wavefill.ops.common import validate
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.common.triton_utils import INTERPRETED
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import DEVICE, assert_lse_matches, assert_matches, ints, key_dim

GQA, MLA = DenseSpec(4, 2, 64, 64), DenseSpec(4, 1, 96, 64, mla=True)
SCALE = 0.11
# The interpreter takes seconds for the hundreds of CTAs that the planner gives an H100.
FEW_CTAS = {"nsplit": 2} if INTERPRETED else {}
QUICKLY = {"selftest": False, "overrides": Overrides(**FEW_CTAS)}


def use_few_sms(monkeypatch):
    """The indexer has no `nsplit`, so only a smaller card spares the interpreter its CTAs."""
    if INTERPRETED:
        monkeypatch.setattr(validate, "describe_gpu", partial(describe_gpu, sm_count=2))


def normal(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(DEVICE)


def attention(q, keys, values, sm_scale, sinks=None, window=0, logit_cap=0.0):
    """Return `(out, lse)`. `keys` and `values` have a `[length, kv heads, dim]` per request."""
    q, tokens, outs, lses = q.cpu().double(), len(q) // len(keys), [], []
    for row, query in enumerate(q):
        request, token = divmod(row, tokens)
        stop = max(len(keys[request]) - (tokens - 1 - token), 0)
        seen = slice(max(stop - window, 0) if window else 0, stop)
        k, v = (each[request].cpu().double()[seen] for each in (keys, values))
        k, v = (each.repeat_interleave(len(query) // k.shape[1], 1) for each in (k, v))
        logits = torch.einsum("hd,khd->hk", query, k) * sm_scale
        if logit_cap:
            logits = logit_cap * (logits / logit_cap).tanh()
        lse = logits.logsumexp(1)
        if sinks is not None:
            lse = lse.logaddexp(sinks.detach().cpu().double())
        outs.append(torch.einsum("hk,khd->hd", (logits - lse[:, None]).exp(), v))
        lses.append(lse)
    return torch.stack(outs), torch.stack(lses)


def assert_state(state, wanted):
    (out, lse), (wanted_out, wanted_lse) = state, wanted
    assert lse.dtype == torch.float32 and lse.shape == out.shape[:2]
    assert_matches(out.cpu(), wanted_out)
    assert_lse_matches(lse.cpu(), wanted_lse, tolerance=5e-3)


def assert_same_bits(result, wanted):
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)


@dataclass
class Paged:
    """One dense layer on shuffled pages. Every slot that holds no key is NaN."""

    spec: DenseSpec
    q: Tensor
    k: Tensor
    v: Tensor
    block_table: Tensor
    seq_lens: Tensor
    keys: list[Tensor]
    values: list[Tensor]

    @property
    def caches(self):
        return (self.k,) if self.spec.mla else (self.k, self.v)

    @property
    def table(self):
        return {"block_table": self.block_table, "seq_lens": self.seq_lens}

    @property
    def slots(self):
        return [cache.flatten(0, 1) for cache in self.caches]

    @property
    def lists(self):
        size, lengths = self.k.shape[1], self.seq_lens.tolist()
        rows = zip(self.block_table.tolist(), lengths, strict=True)
        slots = [row[t // size] * size + t % size for row, n in rows for t in range(n)]
        return ints([0, *accumulate(lengths)]), ints(slots)

    def answer(self, sm_scale=SCALE, v_scale=1.0, **options):
        values = [each.double() * v_scale for each in self.values]
        return attention(self.q, self.keys, values, sm_scale, window=self.spec.window, **options)


def paged(spec=GQA, lengths=(21, 0, 5), page_size=4, seed=0, cache=torch.bfloat16, spare=1):
    """The table has `spare` more columns, and the cache `spare` more pages, than are needed."""
    counts = [math.ceil(length / page_size) for length in lengths]
    total = sum(counts) + spare
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(lengths), max(counts) + spare), -1, dtype=torch.int32)
    table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = order[spare:].int()

    def fill(dim, seed):
        rows = normal(sum(lengths), spec.kv_heads, dim, seed=seed, dtype=cache).cpu().float()
        pages = torch.full((total, page_size, spec.kv_heads, dim), math.nan)
        for row, tokens in zip(table, rows.split([*lengths]), strict=True):
            positions = torch.arange(len(tokens))
            pages[row[positions // page_size], positions % page_size] = tokens
        return pages.to(cache).to(DEVICE), [*rows.split([*lengths])]

    (k, keys), (v, values) = fill(spec.dim, seed + 100), fill(spec.v_dim, seed + 200)
    if spec.mla:
        values = [each[..., : spec.v_dim] for each in keys]
    q = normal(len(lengths) * spec.tokens, spec.heads, spec.dim, seed=seed)
    return Paged(spec, q, k, v, table.to(DEVICE), ints(lengths), keys, values)


def unpack(pages, page_size, layout):
    """Return every slot's float64 key, by the tables of bytes in docs/python.md."""

    def read(data, dtype):
        return data.contiguous().view(dtype).double()

    pages = pages.cpu()
    if layout == "dsa_bf16":
        return read(pages.reshape(-1, 1_152), torch.bfloat16)
    if layout == "dsa":
        fp8, scales, rope = pages.reshape(-1, 656).split([512, 16, 128], 1)
        factors = read(scales, torch.float32).repeat_interleave(128, 1)
    else:
        fp8, rope = pages[:, : page_size * 576].reshape(-1, 576).split([448, 128], 1)
        footers = pages[:, page_size * 576 : page_size * 584].reshape(-1, 8)
        factors = (footers[:, :7].double() - 127).exp2().repeat_interleave(64, 1)
    return torch.cat([read(fp8, torch.float8_e4m3fn) * factors, read(rope, torch.bfloat16)], 1)


@dataclass
class Listed:
    """One sparse layer with one cache."""

    spec: SparseSpec
    q: Tensor
    caches: list[SparseCache]

    def answer(self, sinks=None):
        (cache,) = self.caches
        stored = unpack(cache.pages, cache.page_size, self.spec.layout)[:, None]
        lists = zip(cache.indices.cpu(), cache.lengths.tolist(), strict=True)
        keys = [stored[slots[:length]] for slots, length in lists]
        return attention(self.q, keys, [each[..., :512] for each in keys], SCALE, sinks)


def listed(layout="v4", lengths=(40, 0, 5), page_size=4, seed=0, width=64):
    pages = pack_pages(normal(70, key_dim(layout), seed=seed + 100), page_size, layout)
    indices = (torch.arange(len(lengths) * width) * 11 % 70).view(len(lengths), width)
    kind = layout.removesuffix("_bf16")
    cache = SparseCache(pages, page_size, indices.int().to(DEVICE), ints(lengths), kind)
    spec = SparseSpec(4, width) if layout == "v4" else SparseSpec(4, 0, width, 1, layout)
    return Listed(spec, normal(len(lengths), 4, key_dim(layout), seed=seed), [cache])


def indexer_arguments(batch=2, heads=4, seed=0):
    """Return those of `indexer_logits`. Every row is full, so every column is written."""
    keys = normal(3, 64 * 128, seed=seed + 100, dtype=torch.float8_e4m3fn)
    scales = normal(3, 64, seed=seed + 200, dtype=torch.float32).abs()
    return {
        "q": normal(batch, heads, 128, seed=seed, dtype=torch.float8_e4m3fn),
        "pages": torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1),
        "weights": normal(batch, heads, seed=seed + 300, dtype=torch.float32),
        "lengths": ints([128] * batch),
        "page_table": ints([[row % 3, (row + 2) % 3] for row in range(batch)]),
    }


def assert_logits(logits, q, pages, weights, lengths, page_table):
    keys, scales = pages.cpu()[page_table.cpu()].split([64 * 128, 64 * 4], 2)
    keys = keys.contiguous().view(torch.float8_e4m3fn).double().view(len(q), -1, 128)
    scores = torch.einsum("rhd,rkd->rhk", q.cpu().double(), keys).relu()
    wanted = torch.einsum("rh,rhk->rk", weights.cpu().double(), scores)
    assert_matches(logits.cpu(), wanted * scales.contiguous().view(torch.float32).flatten(1))
