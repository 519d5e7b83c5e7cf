"""A DSA layer from the indexer's scores to attention's result, and what keeps stock."""

import sys
from dataclasses import replace
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend

from sglang_wavefill.cli.main import main
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang import plugin, support
from sglang_wavefill.engines.sglang.backends import dsa
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.indexer.scorer import IndexerScorer
from sglang_wavefill.ops.sparse import decoder, plan
from sglang_wavefill.ops.sparse.config import SplitConfig
from sglang_wavefill.planner.plan import Route
from tests.helpers import assert_matches

from . import dsa_engine, engine
from .dsa_engine import Step, dsa_indexer
from .sparse_engine import PAGE, spy, start_on_a_small_card

Stock = dsa_backend.DeepseekSparseAttnBackend


@pytest.fixture(autouse=True)
def on_a_small_h100(stock_scores, monkeypatch):
    start_on_a_small_card(monkeypatch)
    stand_in_for_gpu_code(monkeypatch)


def stand_in_for_gpu_code(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(dsa_indexer, "deep_gemm", sys.modules["deep_gemm"], raising=False)
    if resolver := getattr(dsa_indexer, "resolve_fp8_paged_mqa_logits_fn", None):
        resolver.cache_clear()  # It would keep an earlier test's stand-in.
    monkeypatch.setattr(dsa_indexer, "get_rope_wrapper", lambda *_, **__: None)
    monkeypatch.setattr(dsa_backend, "concat_mla_absorb_q_general", lambda *q: torch.cat(q, 2))
    for phase in ("decode", "prefill"):
        monkeypatch.setattr(dsa_backend, f"transform_index_page_table_{phase}", dsa_engine.slots_of)
    for name in support.DSA_SUB_BACKENDS:
        method = getattr(Stock, f"_forward_{name}")
        monkeypatch.setattr(Stock, method.__name__, wraps(method)(lambda *_, n=name, **__: n))
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")


def step_on(*args, **options):
    runner = dsa_engine.make_runner(*args, **options)
    return Step(runner, dsa_engine.build(runner))


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("sub_backend", "fp8"), [("fa3", False), ("flashmla_kv", True)])
def test_a_layer_matches_the_reference(sub_backend, fp8, drafts, monkeypatch, wavefill_log):
    step = step_on(sub_backend, fp8, drafts)
    scored, launched = (
        spy(monkeypatch, IndexerScorer, "run"),
        spy(monkeypatch, decoder, "launch_sparse"),
    )
    chosen = step.choose()
    (((_, scoring, *_), logits),) = scored
    step.inputs.assert_scored(logits, chosen, step.slots[:, ::PAGE] // PAGE, step.lengths)
    assert scoring.plan.spec.tokens == (drafts or 1)

    result = step.attend(chosen)
    assert len(launched) == 1 and step.backend.dsa_decode_impl == sub_backend
    assert_matches(result, step.reference(chosen))
    # Apart from FP8 rounding it also matches the keys as they were, the newest included.
    real = 2 * (drafts or 1)  # Later releases never write padding's slot.
    assert relative_error(result[:real], step.reference(chosen, step.keys)[:real]) < 0.15

    active, planned = wavefill_log()
    assert f"DSA on {'FP8' if fp8 else 'bf16'} rows, in place of {sub_backend}" in active
    assert planned.startswith("wavefill plan, batch 3: dsa NSPLIT=") and "; indexer " in planned
    assert planned.endswith("; 3 rows to a request") == bool(drafts)
    assert [(each.layer, each.route) for each in publisher.status.plans[3]] == [
        ("dsa", "ours"),
        ("indexer", "ours"),
    ]


def test_q_may_be_joined_or_padded_and_the_top_k_may_give_slots():
    step = step_on("flashmla_sparse")
    chosen = step.choose()
    step.backend.use_fused_topk, step.backend.dsa_topk_backend = True, DSATopKBackend.SGL_KERNEL
    slots = dsa_engine.slots_of(step.slots, chosen)
    q = torch.cat([step.q, step.q_rope], dim=2).repeat(2, 1, 1)
    result, expected = step.attend(slots, q=q, q_rope=None), step.reference(chosen)
    assert_matches(result, torch.cat([expected, expected * 0]))


def test_a_step_replayed_with_other_lengths_has_a_new_schedule(monkeypatch):
    real = plan.cheapest_launch
    monkeypatch.setattr(
        plan, "cheapest_launch", lambda *a: replace(real(*a), split=SplitConfig(parts=3))
    )
    step, schedules = step_on(), spy(monkeypatch, decoder, "launch_balance")
    for lengths in ([3, 2, 1], [127, 20, 1]):
        step.batch.seq_lens = torch.tensor(lengths)
        step.backend.init_forward_metadata_out_graph(step.batch)
        chosen = step.choose()
        assert_matches(step.attend(chosen), step.reference(chosen))
    assert len(schedules) == 2


@pytest.mark.parametrize("sub_backend", ["fa3", "flashmla_kv"])
def test_a_batch_that_is_routed_to_stock_gets_the_chosen_sub_backend(
    sub_backend, monkeypatch, wavefill_log
):
    step = step_on(sub_backend)
    monkeypatch.setattr(plan, "choose_route", lambda *_: Route(False, "slow"))
    assert step.attend(step.choose()) == sub_backend
    assert wavefill_log()[-1].startswith("wavefill plan, batch 3: dsa stock (slow); indexer ")


def test_other_modes_and_backends_are_stock(stock_scores, wavefill_log):
    step = step_on("flashmla_kv", drafts=3)
    step.batch.forward_mode = engine.ForwardMode.DRAFT_EXTEND_V2
    assert step.attend(chosen := step.choose()) == "flashmla_kv"
    step.batch.forward_mode, step.backend.dsa_prefill_impl = engine.ForwardMode.EXTEND, "fa3"
    assert step.attend(chosen) == "fa3"
    draft = dsa_engine.make_runner()
    draft.is_draft_worker = True
    for step in (Step(draft, dsa_engine.build(draft)), step_on(flagged=False)):
        assert type(step.backend) is Stock and step.attend(step.choose()) == "fa3"
    assert len(stock_scores) == 3 and len(wavefill_log()) == 1


def test_a_call_that_we_cannot_serve_gets_the_chosen_sub_backend(wavefill_log):
    step = step_on("flashmla_kv")
    chosen = step.choose()
    assert step.attend(chosen, q=step.q.half(), q_rope=step.q_rope.half()) == "flashmla_kv"
    assert "keeping stock attention" in wavefill_log()[-1] and "bf16" in wavefill_log()[-1]
    assert step.attend(chosen, llama_4_scaling=torch.ones(1)) == "flashmla_kv"
    assert "it asks for llama_4_scaling" in wavefill_log()[-1]
    step.layer.logit_cap = 30.0
    assert step.attend(chosen) == "flashmla_kv" and "caps its logits" in wavefill_log()[-1]
    assert publisher.status.state == "stock"


def on_the_backend(**changes):
    """The kit's runner is too bare for stock to start in these modes."""

    def change(runner, patch):
        real = Stock.__init__
        patch.setattr(Stock, "__init__", lambda s, r: (real(s, r), vars(s).update(changes))[0])

    return change


def with_context_parallel_decode(runner, patch):
    ranks = engine.overriding(dsa.get_parallel(), attn_dcp_size=2)
    patch.setattr(dsa, "get_parallel", lambda: ranks)


def verifying_on_another_backend(runner, patch):
    speculation = engine.overriding(dsa.get_spec(), speculative_algorithm="EAGLE")
    patch.setattr(dsa, "get_spec", lambda: speculation)
    patch.setattr(dsa, "backend_names", lambda _: ("fa3", "dsa"))


CAUSES = {
    "verifies on the prefill backend, fa3": verifying_on_another_backend,
    "rows of 576 torch.float8_e4m3fn": lambda r, p: p.setattr(
        r.token_to_kv_pool, "dtype", torch.float8_e4m3fn
    ),
    r"dimensions are \(512, 0\)": on_the_backend(qk_rope_head_dim=0),
    "--dsa-decode-backend trtllm": on_the_backend(dsa_decode_impl="trtllm"),
    "pooled indexer": on_the_backend(dsa_index_kpool=4),
    "deterministic": lambda r, p: p.setattr(
        r, "server_args", engine.overriding(r.server_args, enable_deterministic_inference=True)
    ),
    "UE8M0": on_the_backend(kv_scale_ue8m0=True),
    "unfused top-k": on_the_backend(dsa_topk_backend=DSATopKBackend.FLASHINFER),
    "decode context parallelism": with_context_parallel_decode,
    "HiSparse": lambda r, p: p.setattr(r, "hisparse_coordinator", SimpleNamespace()),
    "sinks": lambda r, p: setattr(r.model, "learnable_sink_param", torch.ones(1)),
    "lacks cache_seqlens": lambda r, p: p.setattr(Stock, "_forward_fa3", lambda self, q: q),
}


@pytest.mark.parametrize("reason", CAUSES)
def test_stock_is_kept_loudly(reason, monkeypatch, wavefill_log):
    runner = dsa_engine.make_runner()
    CAUSES[reason](runner, monkeypatch)
    assert type(dsa_engine.build(runner)) is Stock
    (warning,) = wavefill_log()
    assert warning.startswith("wavefill: keeping stock attention")
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    with pytest.raises(Unsupported, match=reason):
        dsa_engine.build(runner)


FORMS = {
    "plain DSA indexer": lambda r, p: p.setattr(
        r.model[0], "__class__", type("Other", (dsa_indexer.Indexer,), {})
    ),
    "FP4": on_the_backend(dsa_fp4_index_k=True),
}


@pytest.mark.parametrize("reason", FORMS)
def test_other_indexers_keep_stock_and_attention_is_ours(
    reason, stock_scores, monkeypatch, wavefill_log
):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    runner = dsa_engine.make_runner()
    FORMS[reason](runner, monkeypatch)
    step = Step(runner, dsa_engine.build(runner))
    chosen = step.choose()
    assert_matches(step.attend(chosen), step.reference(chosen))
    assert stock_scores and "keeping the stock indexer" in wavefill_log()[0]
    assert reason in wavefill_log()[0]


@pytest.mark.parametrize(
    ("gpu", "architecture", "model_type", "flags"),
    [
        ("h100", "DeepseekV32ForCausalLM", "deepseek_v3", ""),
        ("h100", "DeepseekV32ForCausalLM", "deepseek_v3", "--kv-cache-dtype fp8_e4m3"),
        ("rtx-5090", "DeepseekV32ForCausalLM", "deepseek_v3", ""),
        ("rtx-5090", "GlmMoeDsaForCausalLM", "glm_moe_dsa", ""),
    ],
)
def test_the_flag_leaves_the_engines_own_choices_and_check_foresees_them(
    gpu, architecture, model_type, flags, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda *_: (9 if gpu == "h100" else 12, 0)
    )
    config = {
        "architectures": [architecture], "model_type": model_type, "num_attention_heads": 16,
        "num_key_value_heads": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128,
    }  # fmt: skip
    stock = engine.server_args(tmp_path, *flags.split(), config=config)
    words = ["--attention-backend", "wavefill", *flags.split()]
    flagged = engine.server_args(tmp_path, *words, config=config)
    chosen = partial(engine.resolved_field, flagged)
    assert chosen("attention_backend") == "dsa" and getattr(flagged, plugin.MARK)
    for name in ("decode_attention_backend", "dsa_decode_backend", "page_size", "kv_cache_dtype"):
        assert chosen(name) == engine.resolved_field(stock, name)

    status = main(["check", "--gpu", gpu, "--model", str(tmp_path), "--", *words])
    said, sub_backend = "".join(capsys.readouterr()), chosen("dsa_decode_backend")
    if sub_backend in support.DSA_SUB_BACKENDS:
        rows = "bf16" if chosen("kv_cache_dtype") == "bfloat16" else "FP8"
        assert status == 0 and f"{rows} rows, in place of {sub_backend}" in said
    else:
        assert status == 1 and f"{sub_backend} for decode" in said
