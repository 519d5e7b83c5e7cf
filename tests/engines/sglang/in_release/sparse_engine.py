"""What the V4 and DSA tests share: steps, indexer keys, and stand-ins for the stock binaries."""

import sys
from functools import cache
from types import ModuleType

import torch

from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.selftest import check_plan
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.selftest import check_configs
from sglang_wavefill.planner.devices import GPUS

from . import engine

TOP_K, PAGE = 32, 64
TILELANG = "sglang.kernels.ops.attention.dsa.tilelang_kernel"


def stand_in_for_scoring_kernels(patch):
    """Returns the list to which each adds its name when it is called."""
    calls = []
    for name, function in {
        "deep_gemm": "fp8_paged_mqa_logits",
        TILELANG: "tilelang_fp8_paged_mqa_logits",
    }.items():

        def score(q, _pages, _weights, _lengths, _table, _schedule, columns, *_, name=name, **__):
            calls.append(name)
            return torch.zeros(len(q), columns)

        module = ModuleType(name)
        setattr(module, function, score)
        patch.setitem(sys.modules, name, module)
    return calls


def check_each_kernel_once(patch):
    """The interpreter takes seconds over each start-up check."""
    patch.setattr(scorer, "check_plan", lambda plan, _: _check_indexer(plan.spec.tokens))
    patch.setattr(decoder, "check_configs", _check_attention)


@cache
def _check_indexer(tokens):
    plan = plan_indexer(GPUS["h100"], IndexerSpec(engine.INDEX_HEADS, tokens), 1)
    return check_plan(plan, torch.device("cpu"))


def _check_attention(configs, key, *, page_sizes, **options):
    return _check_configs(tuple(configs), key, page_sizes=tuple(page_sizes), **options)


_check_configs = cache(check_configs)


def start_on_a_small_card(patch):
    """The interpreter runs an indexer's CTAs one by one, and they fill the card."""
    patch.setenv("SGLANG_WAVEFILL_SM_COUNT", "2")
    patch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")  # Whatever the default routes are.
    patch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "off")  # These runners have no model.


def spy(patch, owner, name):
    """Returns the list of each call's arguments and result."""
    calls, real = [], getattr(owner, name)

    def call(*args, **options):
        calls.append((args, real(*args, **options)))
        return calls[-1][1]

    patch.setattr(owner, name, call)
    return calls


def step_of(requests, tokens=1, mode=None):
    batch = engine.forward_batch(mode or ("TARGET_VERIFY" if tokens > 1 else "DECODE"))
    batch.batch_size = requests
    return batch


class IndexerInputs:
    """Random queries, and random keys in every page of `buffer`."""

    def __init__(self, buffer, rows):
        keys = torch.randn(len(buffer), PAGE, 128).to(torch.float8_e4m3fn)
        scales = torch.rand(len(buffer), PAGE) + 0.5
        buffer.copy_(torch.cat([x.flatten(1).view(torch.uint8) for x in (keys, scales)], dim=1))
        self.keys = keys.double() * scales[..., None]
        self.q = torch.randn(rows, engine.INDEX_HEADS, 128).to(torch.float8_e4m3fn)
        self.weights = torch.randn(rows, engine.INDEX_HEADS, 1)

    def reference(self, row, pages, length):
        keys = self.keys[pages.long()].flatten(0, 1)[:length]
        return ((self.q[row].double() @ keys.T).relu() * self.weights[row]).sum(0)

    def assert_scored(self, logits, chosen, page_table, lengths):
        """`chosen` is the positions that the engine's top-k took from `logits`, or -1."""
        assert logits.stride(1) == 1 and logits.stride(0) % 4 == 0 and logits.data_ptr() % 16 == 0
        for row, length in enumerate(lengths):
            expected = self.reference(row, page_table[row], length)
            assert (logits[row, :length] - expected).norm() <= 6.7e-3 * expected.norm()
            taken = expected[chosen[row][chosen[row] >= 0].unique().long()]  # Scores may tie.
            assert torch.equal(taken.sort().values, expected.sort().values[-TOP_K:])
