"""V4's own indexer and top-k, on its own pool, with our kernel between them."""

import sys
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata

from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer import plan as indexer_plan
from sglang_wavefill.ops.indexer import scorer, selftest
from sglang_wavefill.ops.sparse import plan
from sglang_wavefill.planner.plan import NOT_RACED, Route
from tests.helpers import ints

from . import engine
from .sparse_engine import PAGE, TILELANG, TOP_K, IndexerInputs, spy, start_on_a_small_card, step_of
from .test_decode import Step, launches  # noqa: F401

pytestmark = pytest.mark.usefixtures("stock_scores")
C4_LAYER = engine.RATIOS.index(4)
TABLE = [[2, 0, 1], [1, 2, 0], [0, 0, 0]]


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    start_on_a_small_card(monkeypatch)


@pytest.fixture
def scored(monkeypatch):
    return spy(monkeypatch, scorer.IndexerScorer, "run")


class Indexing:
    """Requests of `TABLE`, with `counts` rows each. Its projections need CUDA, and are skipped."""

    def __init__(self, backend, lengths, counts=1):
        torch.manual_seed(0)
        self.backend, self.lengths, rows = backend, lengths, len(lengths)
        pages = torch.zeros(3, PAGE * 132, dtype=torch.uint8)  # The kit's pool has too few.
        backend.token_to_kv_pool.c4_indexer_kv_pool.index_k_with_scale_buffer[0] = pages
        self.inputs = IndexerInputs(pages, rows)
        self.table = ints(TABLE).repeat_interleave(torch.tensor(counts), dim=0)
        self.table[torch.arange(3) * PAGE >= ints(lengths)[:, None]] = 0  # Each lists only its own.
        backend._forward_prepare_normal = lambda **_: (self.inputs.q, self.inputs.weights)
        backend.dsa_topk_backend = DSATopKBackend.TORCH
        self.chosen = torch.full((rows, TOP_K), -1, dtype=torch.int32)

    def run(self, batch):
        paged = object.__new__(PagedIndexerMetadata)
        vars(paged).update(
            page_size=256, compressed_page_size=PAGE, page_table=self.table,
            c4_seq_lens=ints(self.lengths), compressed_seq_lens=ints(self.lengths),
            deep_gemm_metadata=None,
        )  # fmt: skip
        core = SimpleNamespace(
            positions=ints(self.lengths), page_table=self.table,
            c4_sparse_page_indices=self.chosen.clone(), c4_sparse_raw_indices=self.chosen,
        )  # fmt: skip
        self.backend.forward_metadata = SimpleNamespace(indexer_metadata=paged, core_metadata=core)
        layer = SimpleNamespace(layer_id=C4_LAYER, use_fp4_indexer=False)
        x = torch.empty(len(self.lengths), 1)
        self.backend.forward_c4_indexer(x=x, q_lora=x, c4_indexer=layer, forward_batch=batch)

    def assert_scored(self, logits):
        self.inputs.assert_scored(logits, self.chosen, self.table, self.lengths)


def decoding(backend):
    return Indexing(backend, [150, 20, 0])


@pytest.fixture(params=["deep_gemm", TILELANG], ids=["sm90", "sm120"])
def hook_target(request, monkeypatch):
    for name in ("SGLANG_OPT_USE_TILELANG_INDEXER", "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"):
        monkeypatch.setenv(name, str(request.param == TILELANG))  # As SGLang sets them on sm120.
    return request.param


def test_decode_is_ours_and_prefill_is_stock(
    hook_target, flagged, scored, stock_scores, wavefill_log
):
    indexing = decoding(engine.build(engine.make_runner(flagged)))
    indexing.run(step_of(3))
    ((_, logits),) = scored
    indexing.assert_scored(logits)
    assert not stock_scores
    indexing.run(step_of(3, mode="EXTEND"))
    assert stock_scores == [hook_target] and len(scored) == 1
    (active,) = wavefill_log()
    assert "; indexer for 4 heads, checked to " in active


@pytest.mark.parametrize(
    ("hook_target", "drafts", "together"),
    [("deep_gemm", 3, 3), (TILELANG, 3, 3), ("deep_gemm", 17, 1)],
    indirect=["hook_target"],
)
def test_a_requests_verified_tokens_share_its_keys(hook_target, drafts, together, flagged, scored):
    backend = engine.build(engine.make_runner(flagged, drafts=drafts))
    # The first request's third token starts a page.
    lengths = [(start + token) // 4 for start in (514, 127, 1) for token in range(drafts)]
    indexing = Indexing(backend, lengths, drafts)
    indexing.run(step_of(3, drafts))
    (((_, planned, *_), logits),) = scored
    indexing.assert_scored(logits)
    assert planned.plan.spec.tokens == together


def test_ragged_verifying_scores_each_row_alone(flagged, scored, monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", "compact")
    backend = engine.build(engine.make_runner(flagged, drafts=2))
    indexing = Indexing(backend, [150, 70, 70, 71, 40, 40], counts=[1, 3, 2])
    indexing.run(step_of(3, 2))
    indexing.assert_scored(scored[0][1])


def test_other_backends_of_the_process_keep_stock(flagged, tmp_path, scored, stock_scores):
    decoding(engine.build(engine.make_runner(flagged))).run(step_of(3))
    draft = engine.make_runner(flagged)
    draft.is_draft_worker = True
    for runner in (draft, engine.make_runner(engine.server_args(tmp_path))):
        backend = engine.build(runner)
        assert type(backend) is DeepseekV4AttnBackend
        decoding(backend).run(step_of(3))
    assert len(scored) == 1 and len(stock_scores) == 2


def attend(backend):
    step = Step(backend)
    return [step.forward(ratio) for ratio in engine.RATIOS]


@pytest.mark.usefixtures("launches")
def test_the_indexer_is_ours_where_attention_is_routed_to_stock(
    flagged, scored, monkeypatch, wavefill_log
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(plan, "decide_route", lambda *_: Route(False, "slow"))
    backend = engine.build(engine.make_runner(flagged))
    decoding(backend).run(step_of(3))
    assert attend(backend) == ["stock"] * 3 and len(scored) == 1
    warning, active, planned = wavefill_log()
    assert "every attention layer is routed to stock" in warning
    assert "4 heads (routed to stock)" in active
    assert planned.startswith("wavefill plan, batch 3: swa stock (slow); c4 stock (slow); c128")
    last = publisher.status.plans[3][-1]
    assert (last.layer, last.route) == ("indexer", "ours") and planned.endswith(last.summary)
    assert "routes every layer to stock" in publisher.status.problem
    assert publisher.status.state == "active"


@pytest.mark.usefixtures("launches")
def test_a_card_with_no_result_starts_on_stock_even_under_strict(
    flagged, stock_scores, monkeypatch, wavefill_log
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.delenv("SGLANG_WAVEFILL_ROUTE")
    backend = engine.build(engine.make_runner(flagged))
    decoding(backend).run(step_of(3))
    assert attend(backend) == ["stock"] * 3 and stock_scores == ["deep_gemm"]
    attention, indexer, *_ = wavefill_log()
    assert attention.endswith(NOT_RACED.reason) and indexer.endswith(NOT_RACED.reason)
    assert publisher.status.state == "active"


def test_an_indexer_that_wins_only_at_large_batches_is_built(flagged, monkeypatch, wavefill_log):
    monkeypatch.delenv("SGLANG_WAVEFILL_ROUTE")
    monkeypatch.setattr(indexer_plan, "decide_route", lambda *a: Route(a[2] > 64, "slow"))
    engine.build(engine.make_runner(flagged))
    assert "; indexer for 4 heads" in wavefill_log()[-1]


def test_a_batch_that_is_routed_to_stock_says_so(flagged, stock_scores, monkeypatch, wavefill_log):
    monkeypatch.setattr(indexer_plan, "decide_route", lambda *a: Route(a[2] != 3, "slow"))
    backend = engine.build(engine.make_runner(flagged))
    decoding(backend).run(step_of(3))
    attend(backend)
    assert stock_scores == ["deep_gemm"] and wavefill_log()[-1].endswith("indexer stock (slow)")


def fp4(runner, patch):
    real = DeepseekV4AttnBackend.__init__

    def init(self, *args):
        real(self, *args)
        assert self.enable_deepseek_v4_fp4_indexer is False
        self.enable_deepseek_v4_fp4_indexer = True

    patch.setattr(DeepseekV4AttnBackend, "__init__", init)


FORMS = {
    "FP4": fp4,
    "PyTorch": lambda r, p: p.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1"),
    "128": lambda r, p: p.setattr(r.model_config.hf_text_config, "index_n_heads", 128),
}


@pytest.mark.parametrize("reason", FORMS)
def test_other_forms_keep_stock_with_one_line_even_under_strict(
    reason, flagged, scored, monkeypatch, wavefill_log
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    runner = engine.make_runner(flagged)
    FORMS[reason](runner, monkeypatch)
    backend = engine.build(runner)
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "0")
    decoding(backend).run(step_of(3))
    warning, active = wavefill_log()
    assert warning.startswith("wavefill: keeping the stock indexer") and reason in warning
    assert "; stock indexer (" in active and not scored


def a_kernel_that_writes_nothing(patch):
    patch.setattr(scorer, "check_plan", selftest.check_plan)
    patch.setattr(selftest, "launch_indexer", lambda *_: None)


FAULTS = {
    "lacks a hook": lambda p: p.delattr(sys.modules["deep_gemm"], "fp8_paged_mqa_logits"),
    "failed the start-up check": a_kernel_that_writes_nothing,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_leaves_attention_ours(reason, flagged, monkeypatch, wavefill_log):
    FAULTS[reason](monkeypatch)
    assert engine.backend_name_in_this_process(flagged) == "WavefillV4Backend"
    assert "keeping the stock indexer" in wavefill_log()[0] and reason in wavefill_log()[0]
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match=reason):
        engine.build(engine.make_runner(flagged))


SURPRISES = {
    "weights": lambda i, p: p.setattr(i.inputs, "weights", i.inputs.weights.double()),
    "did not score with": lambda i, p: p.setenv("SGLANG_OPT_USE_TILELANG_INDEXER", "1"),
}


@pytest.mark.parametrize("reason", SURPRISES)
def test_a_call_that_is_not_ours_is_reported(
    reason, flagged, stock_scores, monkeypatch, wavefill_log
):
    indexing = decoding(engine.build(engine.make_runner(flagged)))
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    strict = decoding(engine.build(engine.make_runner(flagged)))
    for each in (indexing, strict):
        SURPRISES[reason](each, monkeypatch)
    for _ in range(2):
        indexing.run(step_of(3))
    *_, warning = wavefill_log()
    assert wavefill_log().count(warning) == 1 and reason in warning and len(stock_scores) == 2
    assert publisher.status.state == "active" and publisher.status.detail.count(reason) == 1
    stock = sys.modules["deep_gemm"].fp8_paged_mqa_logits
    with pytest.raises(Unsupported, match=reason):
        strict.run(step_of(3))
    assert sys.modules["deep_gemm"].fp8_paged_mqa_logits is stock
