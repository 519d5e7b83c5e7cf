"""Our backend on the engine's own pool, which the engine's own quantiser fills."""

import math
from dataclasses import replace
from functools import cache, wraps

import pytest
import sglang
import torch
import triton
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.mem_cache import deepseek_v4_memory_pool

from sglang_wavefill import SparseCache
from sglang_wavefill.engines.sglang.backends import sparse, v4
from sglang_wavefill.engines.sglang.backends.v4 import HOOK_METHOD
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.ops.sparse.reference import Problem
from sglang_wavefill.ops.sparse.spec import SparseSpec, v4_specs
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import NOT_RACED, Route
from sglang_wavefill.tables.format import empty_table, read_table, write_table
from tests.helpers import assert_matches, ints, tuned_entry

from . import engine
from .sparse_engine import step_of

pytestmark = pytest.mark.usefixtures("stock_scores")

# By compress ratio: the list's width, the slots that the kit's pools hold, and three lengths.
SHAPES = {0: (128, 600, [128, 20, 1]), 4: (512, 200, [150, 5, 1]), 128: (64, 40, [9, 1, 1])}
FIELDS = {
    0: ("swa_page_indices", "swa_topk_lengths"),
    4: ("c4_sparse_page_indices", "c4_sparse_topk_lengths"),
    128: ("c128_page_indices", "c128_topk_lengths_clamp1"),
}
HEADS = 4


def index_list(ratio):
    (width, slots, lengths), seeded = SHAPES[ratio], torch.Generator().manual_seed(ratio)
    indices = torch.full((3, width), -1, dtype=torch.int32)
    for row, length in enumerate(lengths[:2]):
        indices[row, :length] = torch.randperm(slots, generator=seeded)[:length]
    return indices


@cache
def quantised(ratio):
    """Only the listed slots, and once, since the interpreter is slow over each key."""
    keys, listed = torch.randn(SHAPES[ratio][1], 512).bfloat16(), index_list(ratio).unique()[1:]
    packed = engine.kit.quant_to_nope_fp8_rope_bf16_pack_triton(keys[listed])
    return keys, listed.long(), packed


class Step:
    """One decode step of three requests, the last of them padding."""

    def __init__(self, backend, heads=HEADS):
        torch.manual_seed(0)
        self.backend, self.pool, self.heads = backend, backend.token_to_kv_pool, heads
        self.q = torch.full((3, 64, 512), math.nan, dtype=torch.bfloat16)
        self.q[:, :heads] = torch.randn(3, heads, 512)
        self.sinks = torch.randn(64)
        self.lists, fields = {}, {}
        for ratio, (_, _, lengths) in SHAPES.items():
            self.lists[ratio] = index_list(ratio), ints(lengths)
            fields |= zip(FIELDS[ratio], self.lists[ratio], strict=True)
        engine.set_metadata(backend, **fields)

    def fill(self, layer_id, ratio):
        """Returns the keys as they were before quantising, and the cache that holds them."""
        pool, (keys, listed, packed) = self.pool, quantised(ratio)
        store = pool.layer_mapping[layer_id].compress_kv_pool if ratio else pool.swa_kv_pool
        index = 0 if ratio else layer_id
        store.set_key_buffer(index, listed, packed)
        return keys, SparseCache(store.kv_buffer[index], store.page_size, *self.lists[ratio])

    def forward(self, ratio, mode="DECODE", q=None, layer_id=None, **options):
        q = self.q if q is None else q
        layer = engine.attention_layer(layer_id or engine.RATIOS.index(ratio), self.heads)
        options = {"attn_sink": self.sinks, "save_kv_cache": False} | options
        return self.backend.forward(
            q=q, k=q, v=q, layer=layer, forward_batch=step_of(1, mode=mode),
            compress_ratio=ratio, **options,
        )  # fmt: skip


@pytest.fixture(scope="module")
def step(flagged):
    return Step(engine.build(engine.make_runner(flagged, HEADS)))


@pytest.fixture
def launches(monkeypatch):
    seen, real = [], decoder.launch_sparse
    monkeypatch.setattr(
        decoder, "launch_sparse", lambda *a, **k: (seen.append(a[6].split), real(*a, **k))
    )
    stock = getattr(DeepseekV4AttnBackend, HOOK_METHOD)
    monkeypatch.setattr(DeepseekV4AttnBackend, HOOK_METHOD, wraps(stock)(lambda *_, **__: "stock"))
    return seen


@pytest.mark.parametrize("mode", ["DECODE", "TARGET_VERIFY"])
@pytest.mark.parametrize("ratio", engine.RATIOS)
def test_decode_matches_the_reference(step, ratio, mode, launches):
    filled = [step.fill(engine.RATIOS.index(ratio), kind) for kind in dict.fromkeys((0, ratio))]
    q, sinks = step.q[:, :HEADS], step.sinks[:HEADS]
    result = step.forward(ratio, mode)
    assert len(launches) == 1
    assert_matches(result, Problem(q, tuple(cache for _, cache in filled), sinks).reference())

    # Apart from FP8 rounding it also matches keys that our own layout code never touched.
    keys = torch.cat([k[c.indices[0, : c.lengths[0]].long()] for k, c in filled]).double()
    logits = torch.cat([q[0].double() @ keys.T * 512**-0.5, sinks[:, None]], dim=1)
    assert relative_error(result[:1], (logits.softmax(1)[:, :-1] @ keys)[None]) < 0.15


def test_the_window_is_read_in_the_pages_that_store_it(flagged, launches, monkeypatch):
    """On sm120, later releases can store each of the allocator's pages of 256 keys as four."""
    splits_pages = hasattr(envs, "SGLANG_OPT_SM120_DIRECT_SWA_KV")
    if splits_pages:
        monkeypatch.setenv("SGLANG_OPT_SM120_DIRECT_SWA_KV", "1")
        sm120 = engine.overriding(deepseek_v4_memory_pool.get_platform(), is_sm120=True)
        monkeypatch.setattr(deepseek_v4_memory_pool, "get_platform", lambda: sm120)
    step = Step(engine.build(engine.make_runner(flagged, HEADS)))
    _, window = step.fill(0, 0)
    assert (window.page_size < step.pool.swa_page_size) == splits_pages
    reference = Problem(step.q[:, :HEADS], (window,), step.sinks[:HEADS]).reference()
    assert_matches(step.forward(0), reference)
    assert len(launches) == 1


def test_a_verifying_step_is_planned_by_rows_and_logged_by_requests(
    flagged, launches, wavefill_log
):
    fresh = Step(engine.build(engine.make_runner(flagged, HEADS, drafts=3)))
    for ratio in engine.RATIOS:
        fresh.forward(ratio, "TARGET_VERIFY")
    assert len(launches) == 3
    planned = wavefill_log()[-1]
    assert planned.startswith("wavefill plan, batch 1: swa") and "; 3 rows to a request" in planned


def test_a_breakable_graph_gets_back_as_many_heads_as_it_gave(step, launches, monkeypatch):
    step.fill(0, 0)
    usual = step.forward(0, "TARGET_VERIFY")
    monkeypatch.setattr(v4, "is_in_breakable_cuda_graph", lambda: True)
    padded = step.forward(0, "TARGET_VERIFY")
    assert padded.shape == step.q.shape and torch.equal(padded[:, :HEADS], usual)


def test_q_may_have_more_or_fewer_rows_than_the_metadata(step, launches):
    step.fill(1, 0), step.fill(1, 4)
    usual = step.forward(4).double()
    assert_matches(step.forward(4, q=step.q[:2]), usual[:2])
    assert_matches(step.forward(4, q=step.q.repeat(2, 1, 1)), torch.cat([usual, usual * 0]))


def test_the_new_token_is_stored_before_it_is_read(step, launches, monkeypatch):
    monkeypatch.setattr(step.backend, "store_cache", lambda layer, *_: launches.append(layer))
    step.forward(128, save_kv_cache=True)
    assert launches[0] == 2 and len(launches) == 2


@pytest.mark.parametrize("mode", ["EXTEND", "MIXED", "IDLE", "DRAFT_EXTEND_V2"])
def test_other_modes_are_stock(step, launches, mode, wavefill_log):
    assert step.forward(4, mode) == "stock"
    assert not launches and not wavefill_log()


def test_an_unknown_option_goes_to_stock_with_one_warning(
    step, launches, wavefill_log, monkeypatch
):
    assert [step.forward(4, inv_rope=True) for _ in range(2)] == ["stock"] * 2
    (warning,) = wavefill_log()
    assert "inv_rope" in warning and not launches
    monkeypatch.setattr(
        step.backend, "settings", step.backend.settings.model_copy(update={"strict": True})
    )
    with pytest.raises(Unsupported, match="inv_rope"):
        step.forward(4, inv_rope=True)


def test_the_log_has_one_active_line_and_one_plan_for_each_batch(
    flagged, launches, wavefill_log, monkeypatch
):
    from sglang_wavefill.ops.sparse import plan

    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "131")
    monkeypatch.setenv("SGLANG_WAVEFILL_TARGET_CTAS", "6")
    monkeypatch.setattr(plan, "choose_route", lambda _, layer, *__: Route(layer.ratio != 4, "slow"))
    fresh = Step(engine.build(engine.make_runner(flagged, HEADS)))
    results = [fresh.forward(ratio) for ratio in engine.RATIOS * 2]
    assert [isinstance(result, str) for result in results] == [False, True, False] * 2
    assert [launch.nsplit for launch in launches] == [2] * 4
    *_, active, pinned, planned = wavefill_log()
    assert active.startswith("wavefill active")
    assert f"SGLang {sglang.__version__}" in active and "131 SMs" in active
    assert "TARGET_CTAS=6 overrides the planner; predicted" in pinned
    assert planned.startswith("wavefill plan, batch 3: swa NSPLIT=2 TARGET_CTAS=6")
    assert "c4 stock (slow)" in planned and "not tuned]" in planned
    assert "no tuned table for this shape on sm90 with 131 SMs" in active


@pytest.mark.parametrize(("shared", "heads"), [(True, 2), (False, HEADS)])
def test_the_check_has_the_heads_that_context_parallel_ranks_decode(
    flagged, shared, heads, wavefill_log, monkeypatch
):
    runner = engine.make_runner(flagged, HEADS)
    ranks = engine.overriding(
        sparse.get_parallel(), attn_cp_size=2, enable_cp_decode_attn_tp=shared
    )
    monkeypatch.setattr(sparse, "get_parallel", lambda: ranks)
    engine.build(runner)
    assert f"kernel for {heads} heads" in wavefill_log()[-1]


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """C4 is balanced and C128 is stock. A second file is damaged."""
    table = empty_table(replace(GPUS["h100"], sms=20), triton.__version__)
    table.entries = [
        tuned_entry(SparseSpec(HEADS, 128, 512, 4), 3, cut=SplitConfig(parts=4)),
        tuned_entry(SparseSpec(HEADS, 128, 8192, 128), 3, use_stock=True),
    ]
    write_table(table, tmp_path / "mine.json")
    (tmp_path / "cut short.json").write_text("{")
    monkeypatch.setenv("SGLANG_WAVEFILL_TUNED_DIR", str(tmp_path))
    monkeypatch.setenv("SGLANG_WAVEFILL_SM_COUNT", "20")
    return tmp_path


def test_a_tuned_table_decides_and_the_log_says_so(flagged, tuned, launches, wavefill_log):
    fresh = Step(engine.build(engine.make_runner(flagged, HEADS)))
    results = [fresh.forward(ratio) for ratio in engine.RATIOS]
    assert isinstance(results[2], str) and [split.parts for split in launches] == [4]
    refused, *_, active, planned = wavefill_log()
    assert f"{tuned / 'cut short.json'} is not a tuned table" in refused
    assert f"2 tuned launches from {tuned / 'mine.json'}, but none for swa layers" in active
    swa, c4, c128 = planned.split("; ")
    assert swa.endswith(f"swa stock ({NOT_RACED.reason})")
    assert c4.endswith("[mma8 balanced parts=4, tuned]")
    assert c128 == "c128 stock (no faster than flashmla when raced)"


def test_lists_padded_past_the_context_limit_keep_their_table(
    flagged, tuned, launches, wavefill_log
):
    runner = engine.make_runner(flagged, HEADS)
    (layer,) = v4_specs(HEADS, {128}, 512, runner.model_config.context_len)  # As `tune` has it.
    table = read_table(tuned / "mine.json")
    table.entries = [tuned_entry(layer, 3, cut=SplitConfig(parts=7))]
    write_table(table, tuned / "mine.json")
    fresh = Step(engine.build(runner))
    caches = fresh.fill(2, 0)[1], fresh.fill(2, 128)[1]
    metadata = fresh.backend.forward_metadata.core_attn_metadata
    metadata.c128_page_indices = torch.nn.functional.pad(caches[1].indices, (0, 64), value=-1)
    *_, result = (fresh.forward(ratio) for ratio in engine.RATIOS)
    assert_matches(result, Problem(fresh.q[:, :HEADS], caches, fresh.sinks[:HEADS]).reference())
    assert wavefill_log()[-1].endswith("parts=7, tuned]") and launches[-1].parts == 7


def test_a_steps_layers_share_one_schedule_and_the_next_step_has_its_own(
    flagged, tuned, monkeypatch
):
    fresh = Step(engine.build(engine.make_runner(flagged, HEADS)))
    caches = fresh.fill(1, 0)[1], fresh.fill(1, 4)[1]
    schedules, real = [], decoder.launch_balance
    monkeypatch.setattr(decoder, "launch_balance", lambda *a: schedules.append(real(*a)))
    real_caches = fresh.backend._caches  # The kit's pool has one C4 layer, which stands for two.
    monkeypatch.setattr(fresh.backend, "_caches", lambda _, *rest: real_caches(1, *rest))
    problem = Problem(fresh.q[:, :HEADS], caches, fresh.sinks[:HEADS])
    for steps, lengths in enumerate(([3, 5, 1], [150, 0, 1]), 1):
        caches[1].lengths.copy_(ints(lengths))
        for layer_id in (1, 3):
            assert_matches(fresh.forward(4, layer_id=layer_id), problem.reference())
        assert len(schedules) == steps

    caches[1].lengths.copy_(ints([40, 5, 1]))  # Other metadata is another step, at any layer.
    engine.set_metadata(fresh.backend, **vars(fresh.backend.forward_metadata.core_attn_metadata))
    assert_matches(fresh.forward(4, layer_id=5), problem.reference())
