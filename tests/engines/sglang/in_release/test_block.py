"""The fused block inside the engine's own V4 model."""

import inspect
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.runtime_context import get_flags

from sglang_wavefill.engines.common.block import fused, start
from sglang_wavefill.engines.common.block.layers import source_digest
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.sglang import compat
from sglang_wavefill.engines.sglang.block import seams
from sglang_wavefill.engines.sglang.block.model import V4Layers
from sglang_wavefill.engines.sglang.block.start import block_races, start_in_sglang
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block import launch, selftest
from sglang_wavefill.ops.block import plan as planner
from sglang_wavefill.ops.block.config import candidate_configs
from sglang_wavefill.ops.block.plan import SETTING
from sglang_wavefill.ops.block.reference import piece_reference
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import NOT_RACED
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.entries.block import PieceEntry
from sglang_wavefill.tables.lookup import TunedTables

from . import engine, v4_model
from .sparse_engine import spy
from .v4_model import built_model, deepseek_v4

H100, RTX = GPUS["h100"], GPUS["rtx-pro-6000"]
SMALL_CARD = replace(H100, sms=2)  # The interpreter runs CTAs one by one, and these are the fewest.
PIECES = ("hyper_connection", "c4_wqkv_a", "c128_wqkv_a", "wq_b", "c4_wq_b", "wo_a", "wo_b")


@pytest.fixture
def build(tmp_path):
    with ExitStack() as stack:
        yield lambda *flags, **config: stack.enter_context(built_model(tmp_path, *flags, **config))


@pytest.fixture
def unchecked(monkeypatch):
    """The interpreter takes many seconds over the start-up check."""
    monkeypatch.setattr(fused, "check_piece", lambda *_: 0.0)


@pytest.fixture
def quick(unchecked, monkeypatch):
    """The reference stands in for the projection's kernel, where a test is of the wiring alone."""

    def project(plan, *arguments):
        outs = zip(piece_reference(plan.spec, *arguments), plan.spec.linears, strict=True)
        return [out.float() if linear.float32 else out.bfloat16() for out, linear in outs]

    monkeypatch.setattr(seams, "project", project)


@pytest.fixture
def exact_stock(monkeypatch):
    """Stock's rounding of the rows to FP8 would hide a fault of several percent."""

    def block_fp8_linear(input, weight, block_size, weight_scale, **_):
        scales = weight_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (input.float() @ (weight.float() * scales).T).bfloat16()

    (module, name, _), *others = v4_model.BINARIES
    monkeypatch.setattr(v4_model, "BINARIES", [(module, name, block_fp8_linear), *others])


def started(rig, setting="on", gpu=SMALL_CARD, strict="0", tables=None):
    settings = load_settings({SETTING: setting, "SGLANG_WAVEFILL_STRICT": strict})
    return start_in_sglang(runner_of(rig), gpu, settings, tables)


def runner_of(rig):
    return SimpleNamespace(model=rig.model, server_args=rig.server_args)


def races_of(rig, setting="auto"):
    races = block_races(runner_of(rig), RTX, load_settings({SETTING: setting}))
    return {race.spec.kind: race for race in races}


def won(*races, most_rows):
    tables = TunedTables()
    for race, rows in ((each, n) for each in races for n in each.batches):
        entry = PieceEntry(
            piece=race.spec, batch=rows, tile=candidate_configs(race.spec, rows)[-1],
            use_stock=rows > most_rows, stock=race.stock, us={}, stock_us={},
        )  # fmt: skip
        tables.add([entry], "a race")
    return tables


def measured(monkeypatch, **rows_by_kind):
    """Make it as if these pieces had been timed, and had won at these rows."""
    monkeypatch.setattr(planner, "measured_wins", lambda _: rows_by_kind)


def assert_alike(ours, stock):
    assert ours.keys() == stock.keys()
    for name in stock:
        assert relative_error(ours[name], stock[name].double()) < 0.02, name


def assert_same(result, stock):
    assert all(torch.equal(result[name], stock[name]) for name in stock)


def test_the_digest_is_this_releases():
    digest = source_digest(deepseek_v4, v4_model.indexer, v4_model.compressor)
    assert compat.V4_SOURCE_DIGESTS[digest] == sglang.__version__


@pytest.mark.parametrize(("mode", "rows"), [("DECODE", 3), ("TARGET_VERIFY", 12)])
def test_every_piece_runs_and_the_step_matches_stock(
    exact_stock, unchecked, build, monkeypatch, wavefill_log, mode, rows
):
    rig = build()
    stock, signature = rig.step(rows, mode), inspect.signature(rig.model.forward)
    assert "hyper_connection at 1-256 rows, c4_wqkv_a at 1-32 rows" in started(rig)
    projections = spy(monkeypatch, seams, "project")
    connections = spy(monkeypatch, launch, "connect")
    assert_alike(rig.step(rows, mode), stock)

    assert {args[0].label for args, _ in projections} == set(PIECES[1:])
    assert (len(projections), len(connections)) == (2 * 4, 3)
    left = {"mhc_pre": 1, "mhc_post": 1, "fused_hc_head": 1, "indexer_query": 1}
    assert rig.stock_calls == left | {"fused_q_norm_rope": 2, "rmsnorm": 1}  # It is the last norm.
    assert rig.used_side_streams and inspect.signature(rig.model.forward) == signature
    assert publisher.status.fused_block == {rows: list(PIECES)}
    assert wavefill_log()[-1].startswith(f"wavefill block, {rows} rows: hyper_connection 4 CTAs")


def test_the_check_passes_beside_the_engines_own_sequences(build, monkeypatch):
    rig = build()
    measured(monkeypatch, **dict.fromkeys(PIECES, range(1, 5)))
    checks = spy(monkeypatch, fused, "check_piece")
    collectives = spy(monkeypatch, type(attention_of(rig).wo_b), "__call__")
    description = started(rig, "auto", H100)
    assert all(f"{kind} at 1-4 rows" in description for kind in PIECES), description
    assert [(args[0].label, args[0].batch) for args, _ in checks] == [(p, 4) for p in PIECES]
    assert all(0 < error < 6.7e-3 for _, error in checks) and not collectives


@pytest.mark.parametrize("kind", PIECES)
def test_a_piece_works_among_stock_ones(exact_stock, quick, build, monkeypatch, kind):
    rig = build()
    stock = rig.step(2)
    measured(monkeypatch, **{kind: range(2, 3)})
    started(rig, "auto", H100)
    ours = rig.step(2)
    assert_alike(ours, stock)
    assert publisher.status.fused_block == {2: [kind]}
    rig.step(3)
    assert publisher.status.fused_block[3] == []


def test_prefill_and_eager_steps_are_stock_and_a_captured_one_leaves_no_trace(quick, build):
    rig = build()
    stock, einsum = rig.step(2), torch.einsum
    started(rig)
    assert not torch.equal(rig.step(2)["output"], stock["output"])
    assert_same(rig.step(2, "EXTEND"), stock)
    assert_same(rig.step(2, capturing=False), stock)
    assert torch.einsum is einsum
    V4Layers(rig.model)  # It would refuse a swap or a hook that was left behind.


def test_the_experts_see_torchs_own_einsum(quick, build):
    """They may compile a function, and `torch.compile` then lists Torch's own, once for all."""
    rig, seen = build(), []
    started(rig)
    for layer in rig.model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: seen.append(torch.einsum))
    rig.step(2)
    assert seen == [torch.einsum] * 2


def test_the_routed_experts_leave_their_input_for_the_shared_one(quick, build):
    rig = build()
    started(rig)
    rig.step(2)
    for layer in rig.model.model.layers:
        assert layer.mlp.in_place == [False] and layer.mlp.experts.moe_runner_config.inplace


def test_it_reads_the_engines_own_weights(exact_stock, quick, build):
    rig = build()
    started(rig)
    before = rig.step(1)
    for name, parameter in rig.model.named_parameters():
        if "self_attn" in name or "hc_" in name:
            parameter.data.copy_(parameter.data.float().flip(-1))
    after = rig.step(1)
    assert relative_error(after["output"], before["output"].double()) > 0.1
    assert_alike(after, rig.step(1, capturing=False))


def test_heads_padded_as_on_a_tensor_parallel_rank(exact_stock, unchecked, build, monkeypatch):
    rig = build(num_attention_heads=16, o_groups=2, compress_ratios=[0])
    rig.model.model.layers[0].self_attn.attn_tp_size = 4
    measured(monkeypatch, wo_a=range(1, 3))
    attend = v4_model.Backend.forward

    def padded(backend, q, layer, **_):
        assert q.shape[1] == 64
        out = torch.full_like(q, torch.nan)
        out[:, :16] = attend(backend, q[:, :16], layer)
        return out

    monkeypatch.setattr(v4_model.Backend, "forward", padded)
    stock = rig.step(2)
    started(rig, "auto", H100)
    assert_alike(rig.step(2), stock)
    assert rig.stock_calls["fused_rope_inplace"] == 0


def test_stocks_wo_a_is_spared_its_copy(unchecked, build, monkeypatch):
    rig = build(num_attention_heads=16, o_groups=2, compress_ratios=[0])
    stock, dense = rig.step(3), []
    measured(monkeypatch, uncopied_wo_a=range(3, 4))
    started(rig, "auto", H100)
    wo_b = rig.model.model.layers[0].self_attn.wo_b
    wo_b.register_forward_pre_hook(lambda _, inputs: dense.append(inputs[0].data_ptr()))
    products = spy(monkeypatch, torch, "bmm")
    assert_alike(rig.step(3), stock)
    assert dense == [out.data_ptr() for _, out in products]


@pytest.mark.parametrize(("gpu", "used"), [("h100", True), ("rtx-pro-6000", False)])
def test_side_streams_go_past_64_rows_only_on_sm90(unchecked, build, monkeypatch, gpu, used):
    rig = build()
    stock = rig.step(96)
    assert not rig.used_side_streams
    measured(monkeypatch, side_streams=range(65, 129))
    monkeypatch.setattr(planner, "is_measured", lambda _: True)
    started(rig, "auto", GPUS[gpu])
    assert_same(rig.step(96), stock)
    assert rig.used_side_streams == used
    rig.step(129)
    assert not rig.used_side_streams


def test_a_side_stream_waits_for_the_launch_whose_result_it_takes(quick, build, monkeypatch):
    rig, project, take, ordered = build(), seams.project, seams._SharedLaunch._take, []

    def launched(*arguments):
        results = project(*arguments)
        torch.cuda.current_stream().follows |= set(results)
        return results

    def taken(*arguments):
        result, stream = take(*arguments), torch.cuda.current_stream()
        if stream is not rig.streams[0]:
            ordered.append(result in stream.follows)
        return result

    monkeypatch.setattr(seams, "project", launched)
    monkeypatch.setattr(seams._SharedLaunch, "_take", taken)
    started(rig)
    rig.step(2)
    assert len(ordered) >= 4 and all(ordered)


def test_the_kv_streams_input_is_not_freed_before_the_streams_join(unchecked, build, monkeypatch):
    rig, stored, alive = build(), [], []
    measured(monkeypatch, side_streams=range(65, 129))
    started(rig, "auto", H100)
    backend, rope = v4_model.Backend, deepseek_v4.fused_q_norm_rope

    def store(_, kv, **__):
        stored.append(weakref.ref(kv._base))

    def last_call_before_the_join(*args):
        alive.append(stored[-1]() is not None)
        rope(*args)

    monkeypatch.setattr(backend, "set_swa_key_buffer_radix_fused_norm_rope", store)
    with mock.patch.object(deepseek_v4, "fused_q_norm_rope", last_call_before_the_join):
        rig.step(96)
    assert alive == [True, True]


def attention_of(rig):
    return rig.model.model.layers[1].self_attn


def wrap_forward(patch, rig):
    stock = deepseek_v4.MQALayer.forward
    patch.setattr(deepseek_v4.MQALayer, "forward", wraps(stock)(lambda *a, **k: stock(*a, **k)))


def store_as_bf16(patch, rig):
    weight = attention_of(rig).wo_b.weight
    weight.data = weight.data.bfloat16()


def wrap_in_an_adapter(patch, rig):
    attention_of(rig).wq_b = torch.nn.Sequential(attention_of(rig).wq_b)


def patch_an_instance(patch, rig):
    attention_of(rig)._compute_q_b = attention_of(rig)._compute_q_b


UNRECOGNISED = {
    "MQALayer.forward has been patched": wrap_forward,
    "MQALayer._compute_q_b has been patched": patch_an_instance,
    "wo_b's weight must be torch.float8_e4m3fn": store_as_bf16,
    "wq_b is a Sequential": wrap_in_an_adapter,
    "RMSNorm has a forward hook": lambda _, rig: attention_of(rig).q_norm.register_forward_hook(
        lambda *_: None
    ),
    "not that of a tested release": lambda patch, _: patch.setattr(compat, "V4_SOURCE_DIGESTS", {}),
}


@pytest.mark.parametrize("reason", UNRECOGNISED)
def test_an_unrecognised_layer_keeps_the_stock_block(build, wavefill_log, reason):
    rig = build()
    with pytest.MonkeyPatch.context() as patch:
        UNRECOGNISED[reason](patch, rig)
        assert not races_of(rig)
        description = started(rig)
        with pytest.raises(Unsupported, match=f"{SETTING}=on, but .*{reason}"):
            started(rig, strict="1")
    assert description.startswith("stock block (") and reason in description
    (line,) = wavefill_log()
    assert "keeping the stock block" in line and reason in line
    assert "forward" not in vars(rig.model)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ("--enable-lora --max-lora-rank 8 --lora-target-modules all", "LoRA"),
        ("--enable-torch-compile", "torch.compile"),
        ("--cpu-offload-gb 1", "weight offloading"),
    ],
)
def test_a_mode_that_it_does_not_know_keeps_the_stock_block(tmp_path, build, flags, mode):
    rig = build()
    rig.server_args = engine.server_args(tmp_path, *flags.split())
    assert started(rig) == f"stock block ({mode} is not served)"


def test_with_data_parallel_attention_projections_run_only_when_asked_for(
    unchecked, build, monkeypatch, wavefill_log
):
    rig = build()
    measured(monkeypatch, wo_b=range(1, 9), hyper_connection=range(1, 9))
    monkeypatch.setattr(get_flags().dp, "enabled", True)
    by_default = started(rig, "auto", H100, strict="1")
    assert "(hyper_connection at 1-8 rows)" in by_default
    assert [*races_of(rig)] == ["hyper_connection"]
    assert sum("with data-parallel attention" in line for line in wavefill_log()) == 1
    del rig.model.forward
    assert "wo_b at" in started(rig, "on", H100)


def test_without_decode_graphs_it_says_that_it_is_stock(build):
    rig = build("--disable-decode-cuda-graph")
    assert started(rig) == "stock block (decode is not captured in full CUDA graphs)"


def test_side_streams_that_the_operator_turned_off_are_not_claimed(unchecked, build, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_USE_MULTI_STREAM_OVERLAP", "0")
    description = started(build())
    assert "wo_b at" in description and "side_streams" not in description


@pytest.mark.parametrize(
    ("setting", "gpu", "reason"),
    [("off", "h100", f"{SETTING}=off"), ("auto", "rtx-pro-6000", NOT_RACED.reason)],
)
def test_it_is_off_where_it_is_turned_off_or_unraced(build, monkeypatch, setting, gpu, reason):
    rig = build()
    measured(monkeypatch, wo_b=range(1, 9))
    assert started(rig, setting, GPUS[gpu], strict="1") == f"stock block ({reason})"
    assert "forward" not in vars(rig.model)


def test_on_another_card_the_pieces_that_won_their_races_run(exact_stock, build, monkeypatch):
    rig = build()
    stock, races = rig.step(3), races_of(rig)
    assert [*races] == [*PIECES] and not races_of(rig, "on") and not races_of(rig, "off")
    fused_mhc = sglang.__version__ != "0.5.17"
    assert races["hyper_connection"].stock == ("sglang_fused_mhc" if fused_mhc else "sglang")
    tables = won(races["wo_b"], most_rows=4)
    monkeypatch.setattr(selftest, "MAX_ERROR_OVER_STOCK", 2)  # This stock does not round to FP8.
    assert "(wo_b at 1-4 rows)" in started(rig, "auto", RTX, strict="1", tables=tables)
    projections = spy(monkeypatch, seams, "project")
    assert_alike(rig.step(3), stock)
    assert [str(args[0].config) for args, _ in projections] == ["64 columns x 8 rows"] * 2


def test_an_fp8_kernel_that_has_no_baseline_is_neither_raced_nor_replaced(
    unchecked, build, monkeypatch, wavefill_log
):
    rig, fp8_utils = build(), v4_model.fp8_utils
    tables = won(*races_of(rig).values(), most_rows=8)
    monkeypatch.setattr(
        fp8_utils, "FP8_GEMM_RUNNER_BACKEND", fp8_utils.Fp8GemmRunnerBackend.CUTLASS
    )
    assert [*races_of(rig)] == [*PIECES]
    monkeypatch.setattr(fp8_utils, "FP8_GEMM_RUNNER_BACKEND", fp8_utils.Fp8GemmRunnerBackend.TRITON)
    assert [*races_of(rig)] == ["hyper_connection", "wo_a"]
    description = started(rig, "auto", RTX, strict="1", tables=tables)
    assert "(hyper_connection at 1-8 rows, wo_a at 1-8 rows)" in description
    (line,) = wavefill_log()
    assert "cannot be raced against --fp8-gemm-backend triton" in line


def test_a_wrong_kernel_fails_the_check_and_the_others_run(build, monkeypatch, wavefill_log):
    rig, run = build(), selftest.run_piece
    measured(monkeypatch, c4_wqkv_a=range(1, 3), wo_b=range(1, 3))

    def wrong_in_wo_b(plan, *arguments):
        return [out * (1.02 if plan.label == "wo_b" else 1) for out in run(plan, *arguments)]

    monkeypatch.setattr(selftest, "run_piece", wrong_in_wo_b)
    assert "(c4_wqkv_a at 1-2 rows)" in started(rig, "auto", H100, strict="1")
    assert "keeping the stock wo_b" in wavefill_log()[0] and "start-up check" in wavefill_log()[0]
    rig.step(1)
    assert publisher.status.fused_block == {1: ["c4_wqkv_a"]}


def test_only_what_the_other_ranks_agree_to_runs(unchecked, build, monkeypatch, wavefill_log):
    rig, proposals = build(), []

    def agree(_topic, propose):
        proposals.append(propose())
        return {k: tile for k, tile in proposals[-1].items() if k.startswith(("wq_b", "wo_b"))}

    monkeypatch.setattr(start, "agree", agree)
    assert "(wq_b at 1-32 rows, wo_b at 1-32 rows)" in started(rig)
    assert any("keeping the stock hyper_connection: another rank" in x for x in wavefill_log())
    del rig.model.forward
    started(rig, gpu=H100)
    assert proposals[0]["hyper_connection 1"] != proposals[1]["hyper_connection 1"]


def test_the_stages_of_a_pipeline_propose_the_same_pieces(build, monkeypatch):
    rig, proposals, checked = build(), [], []
    monkeypatch.setattr(start, "agree", lambda _, propose: proposals.append(propose()) or {})
    monkeypatch.setattr(fused, "check_piece", lambda plan, *_: checked.append(plan.label) or 0.0)
    for stage in range(2):
        checked.clear()
        vars(rig.model.model).update(start_layer=stage, end_layer=stage + 1)
        started(rig)
    assert proposals[0] == proposals[1] and "c4_wqkv_a 1" in proposals[1]
    assert "c128_wqkv_a" in checked and "c4_wqkv_a" not in checked


def test_a_server_starts_it_once_and_its_line_says_so(
    unchecked, stock_scores, flagged, build, monkeypatch, wavefill_log
):
    monkeypatch.setenv(SETTING, "on")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    runner = engine.make_runner(flagged)
    runner.model = build().model
    engine.build(runner)
    forward = runner.model.forward
    engine.build(runner)
    assert runner.model.forward is forward and "forward" in vars(runner.model)
    assert "; fused block in CUDA graphs (hyper_connection at" in publisher.status.detail


def test_a_rank_whose_attention_is_stock_tells_the_others(flagged, monkeypatch):
    proposals = []
    monkeypatch.setattr(start, "agree", lambda _, propose: proposals.append(propose()))
    runner = engine.make_runner(flagged)
    runner.dtype = torch.float16
    engine.build(runner)
    assert publisher.status.state == "stock" and proposals == [{}]
