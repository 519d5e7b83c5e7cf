"""vLLM's own indexer operator, on caches of random keys, and its choice made in float64."""

import json
from functools import cache, wraps

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers import sparse_attn_indexer as stock_indexer

from sglang_wavefill.engines.vllm.backends.indexer import SCORES
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.params import SCALES_AT, IndexerParams
from sglang_wavefill.ops.indexer.reference import indexer_reference
from tests.helpers import DEVICE

from .engine import spy

DEEPGEMM, check_once = getattr(stock_indexer, SCORES), cache(scorer.check_plan)


@pytest.fixture(autouse=True)
def deepgemm_calls(monkeypatch):
    """It also takes our hook out again after the test."""
    monkeypatch.setattr(scorer, "check_plan", check_once)
    return spy_on_deepgemm(monkeypatch)


@pytest.fixture
def scorings(monkeypatch):
    return spy(monkeypatch, scorer, "launch_indexer")


def spy_on_deepgemm(monkeypatch):
    """Returns the list of the stock kernel's calls. On a CPU, Torch stands in for it and top-k."""
    calls = []

    @wraps(DEEPGEMM)
    def score(q, *args, **options):
        calls.append(q[0].shape)
        if DEVICE == "cuda":
            return DEEPGEMM(q, *args, **options)
        return torch.zeros(len(q[0].flatten(0, 1)), options["max_model_len"])

    monkeypatch.setattr(stock_indexer, SCORES, score)
    if DEVICE == "cpu":
        monkeypatch.setattr(_custom_ops, "top_k_per_row_decode", _top_k)
    return calls


def _top_k(logits, _tokens, lengths, out, *_, **__):
    out.fill_(-1)
    for row, length in enumerate(lengths.flatten().clamp(min=0).tolist()):
        best = logits[row, :length].topk(min(length, out.shape[1])).indices
        out[row, : len(best)] = best


def drafting(tokens):
    """Return the flags of a server whose requests have so many tokens in a step."""
    options = {"method": "ngram", "num_speculative_tokens": tokens - 1, "prompt_lookup_max": 2}
    return ("--speculative-config", json.dumps(options)) if tokens > 1 else ()


def fill_keys(operator):
    operator.skip_k_cache_insert = True  # The new tokens' keys are random too.
    pages = operator.k_cache.kv_cache.flatten(1)
    values, scales = pages[:, : SCALES_AT.value], pages[:, SCALES_AT.value :].view(torch.float32)
    values.copy_(torch.randn(values.shape).to(torch.float8_e4m3fn).view(torch.uint8))
    scales.uniform_(0.5, 2)


def queries(heads, rows):
    q = torch.randn(rows, heads, 128, device=DEVICE).to(torch.float8_e4m3fn)
    return q, torch.randn(rows, heads, device=DEVICE)


def choose(operator, q, weights):
    operator.forward_cuda(weights, q, None, weights)


def assert_chooses_as_float64(operator, batch, queries, q, weights, ratio=1):
    """Each row must have its own request's best keys, among those that its token may see."""
    cache, rows = operator.k_cache, sum(queries)
    lengths = [
        (length - later) // ratio
        for length, count in zip(batch.lengths, queries, strict=True)
        for later in reversed(range(count))
    ]
    table = batch.tables[cache.prefix].repeat_interleave(torch.tensor(queries, device=DEVICE), 0)
    params = IndexerParams(
        q[:rows], cache.kv_cache.flatten(1), weights[:rows], torch.tensor(lengths), table
    )
    buffer = operator.topk_indices_buffer
    for logits, length, chosen in zip(indexer_reference(params), lengths, buffer, strict=False):
        best = logits[:length].topk(min(length, len(chosen))).values
        torch.testing.assert_close(
            logits[chosen[chosen >= 0].long()].sort(descending=True).values, best,
            atol=1e-3 * float(best.abs().max()) if length else 0, rtol=0,
        )  # fmt: skip
    assert (buffer[rows : len(q)] == -1).all()
