"""The block's benchmark and races, with the real kernels and a test's stopwatch."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from sglang_wavefill.bench.block import command, measure, race, sequence
from sglang_wavefill.bench.block.baselines_sglang import MHC, SRT_LAYERS, TILELANG_PRE
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.runner import OPS
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.ops.block.params import HyperConnectionWeights
from sglang_wavefill.ops.block.reference import piece_reference
from sglang_wavefill.ops.block.spec import v4_pieces
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.tables.format import empty_table, read_table, write_table

from .stand_ins import use_stopwatch

# Never regenerate this: users hold files like it. Its times are a test's, not a GPU's.
FORMAT_1 = Path(__file__).with_name("bench_block_format_1.json")
SMALL = {"model_type": "deepseek_v4", "num_attention_heads": 8, "index_n_heads": 16, "o_groups": 1}
SMALL |= {"hidden_size": 512, "q_lora_rank": 512, "o_lora_rank": 512}
LINKS = ["hyper_connection", "wqkv_a", "wq_b", "wo_a", "wo_b"]


def fp8_linear(x, weight, block, scales):
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (x.to(weight.dtype).float() @ (weight.float() * scales).T).bfloat16()


def rope(q, k, freqs, positions, inverse):
    pairs = torch.view_as_complex(q.float().unflatten(-1, (-1, 2)))
    turns = freqs[positions, None].conj() if inverse else freqs[positions, None]
    q.copy_(torch.view_as_real(pairs * turns).flatten(-2))


def mhc_post(x, residual, post, comb):
    return (post[..., None] * x[:, None] + comb.mT @ residual.float()).bfloat16()


def mhc_fused(*inputs, fn, hc_scale, hc_base, norm_weight, rms_eps, hc_pre_eps, norm_eps, **rest):
    numbers = rms_eps, hc_pre_eps, norm_eps, rest["hc_post_mult_value"], rest["sinkhorn_repeat"]
    weights = HyperConnectionWeights(fn, hc_scale, hc_base, norm_weight, *numbers)
    residual, post, comb, x = (t.to(fn.device) for t in piece_reference(None, weights, *inputs))
    return residual.bfloat16(), post.float()[..., None], comb.float(), x.bfloat16()


def mhc_pre(residual, **options):
    no_change = torch.zeros(len(residual), 4), torch.eye(4)
    return mhc_fused(residual[:, 0], residual, *no_change, **options)[1:]


@pytest.fixture
def stock(monkeypatch):
    """Stand-ins for SGLang's modules, by the last part of their names."""
    libraries = {
        "deep_gemm": {"set_pdl": lambda on: None},
        f"{SRT_LAYERS}.deep_gemm_wrapper.compile_utils": {},
        f"{SRT_LAYERS}.layernorm": {"RMSNorm": torch.nn.RMSNorm},
        f"{SRT_LAYERS}.quantization.fp8_utils": {
            "dispatch_w8a8_block_fp8_linear": lambda: fp8_linear
        },
        f"{SRT_LAYERS}.attention.dsv4.compressor": {
            "linear_bf16_fp32": lambda x, weight: x.float() @ weight.float().T
        },
        "sglang.srt.environ": {"envs": Mock(**{f"{TILELANG_PRE}.get": lambda: True})},
        f"{OPS}.dsv4": {"fused_rope_inplace": rope},
        MHC: {"mhc_post": mhc_post, "mhc_pre": mhc_pre, "mhc_fused_post_pre": mhc_fused},
    }
    for name, contents in libraries.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(sequence, "_side_streams", lambda count: [Mock()] * count)
    return SimpleNamespace(**{name.rpartition(".")[2]: sys.modules[name] for name in libraries})


@pytest.fixture
def bench(wavefill, stock, monkeypatch, tmp_path):
    """Also requires that the saved file gives the same report."""
    use_stopwatch(monkeypatch, lambda calls: 10.0)

    def run(options, ratios=(0,), status=0):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | {"compress_ratios": ratios}))
        saved = tmp_path / "results.json"
        done = wavefill(f"bench --layer block --tp 1 {options} --model", tmp_path, "--save", saved)
        assert done.status == status, done.err
        assert wavefill("bench --load", saved).out == done.out
        done.rows = {row["piece"]: row for row in json.loads(saved.read_text())["rows"]}
        return done

    return run


@pytest.fixture
def launches(monkeypatch):
    """Puts the quicker reference in our kernels' place. `spoil(plan)` scales a launch's results."""
    launches = SimpleNamespace(seen=[], spoil=lambda plan: 1)

    def run_piece(plan, weights, *inputs):
        launches.seen.append((plan.label, weights[0][0].data_ptr()))
        exact = piece_reference(plan.spec, weights, *inputs)
        return [result * launches.spoil(plan) for result in exact]

    for module in (measure, race):
        monkeypatch.setattr(module, "run_piece", run_piece)
    return launches


@pytest.mark.full
def test_our_kernels_are_checked_and_timed_whatever_their_route(bench):
    rows = bench("--batch 2", ratios=(4, 128)).rows
    assert len(rows) == 8 and rows["wq_b"]["route"] == "stock"
    assert all(0 < row["rms_error"]["wavefill"] < 6e-3 for row in rows.values())
    assert rows["chain"]["rms_error"]["wavefill"] > rows["wo_b"]["rms_error"]["wavefill"]


def test_each_piece_and_the_chain_meet_their_stock_sequences(bench, launches, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_FUSED_BLOCK", "on")
    rows = bench("--batch 1 --draft-tokens 3", ratios=(4, 128)).rows
    assert [*rows] == [LINKS[0], "c4_wqkv_a", "c128_wqkv_a", "wq_b", "c4_wq_b", *LINKS[3:], "chain"]
    for piece, row in rows.items():
        fused = {"sglang_fused_mhc"} if piece in ("hyper_connection", "chain") else set()
        assert (
            {*row["us"]} - {"read_floor"} == {*row["rms_error"]} == {"wavefill", "sglang", *fused}
        )
        assert (row["batch"], row["heads"], row["hidden"]) == (3, 8, 512)
        assert row.get("route") == (None if piece == "chain" else "ours")
    assert 0.01 < rows["wo_b"]["rms_error"]["sglang"] < rows["chain"]["rms_error"]["sglang"]


@pytest.mark.full
def test_each_timed_call_runs_the_whole_chain_on_weights_of_its_own(bench, launches, monkeypatch):
    timed = []
    use_stopwatch(monkeypatch, lambda calls: timed.append(calls) or 10.0)
    bench("--batch 1 --stock sglang")
    ours, _, floor = timed[-3:]
    launches.seen.clear()
    for call in ours:
        call()
    pieces, addresses = zip(*launches.seen, strict=True)
    assert [*pieces] == LINKS * 12 and len({*addresses}) == 60
    fp8_bytes, bf16_bytes = (1_024 + 4_096 + 512) * 512, 512 * 4_096 * 2
    assert floor[0].args[0].nbytes == 24 * 2_048 * 4 + fp8_bytes + bf16_bytes


@pytest.mark.full
def test_a_stock_sequence_that_is_missing_or_wrong_is_skipped(bench, launches, stock):
    del stock.mhc.mhc_fused_post_pre
    stock.dsv4.fused_rope_inplace = lambda *_, inverse: rope(*_, inverse=False)
    done = bench("--batch 2")
    assert {piece: [*row["skipped"]] for piece, row in done.rows.items() if "skipped" in row} == {
        "hyper_connection": ["sglang_fused_mhc"],
        "wo_a": ["sglang"],
        "chain": ["sglang", "sglang_fused_mhc"],
    }
    assert "it is wrong by" in done.rows["wo_a"]["skipped"]["sglang"]
    assert "Skipped sglang:" in done.out


def test_a_wrong_piece_stops_the_run_and_keeps_the_rows_before_it(bench, launches):
    launches.spoil = lambda plan: 1.01 if plan.label == "wq_b" else 1
    done = bench("--batch 1", status=1)
    assert [*done.rows] == LINKS[:2] and "our kernel is wrong by 0.01 on wq_b" in done.err


@pytest.mark.full
def test_a_sweep_times_the_other_tiles_that_are_right(bench, launches):
    launches.spoil = lambda plan: 2 if (plan.label, plan.config.columns) == ("wo_b", 16) else 1
    done = bench("--batch 1 --sweep")
    columns = {
        piece: [trial["tile"]["columns"] for trial in row["sweep"]]
        for piece, row in done.rows.items()
    }
    assert (columns["wq_b"], columns["wo_b"], columns["chain"]) == ([16, 32], [32], [])
    assert "Skipped wo_b at 16 columns x 8 rows: Unsupported: our kernel is wrong" in done.out


def test_format_1_opens_whole(wavefill):
    assert json.loads(wavefill("bench --json --load", FORMAT_1).out) == json.loads(
        FORMAT_1.read_text()
    )
    out = wavefill("bench --load", FORMAT_1).out
    assert "hyper_connection, speed-up over the fastest stock: 1.500x" in out
    assert "chain, time over the read floor: 2.000x" in out and "8.0 at 64 columns" in out


def test_files_of_other_shapes_are_joined_into_one_chart(wavefill, tmp_path):
    other, chart = tmp_path / "other.json", tmp_path / "chart.svg"
    other.write_text(FORMAT_1.read_text().replace('"hidden": 512', '"hidden": 1024'))
    assert wavefill("bench --chart", chart, "--load", FORMAT_1, other).status == 0
    for text in ("hidden size 512, chain", "hidden size 1024, wo_a", "sglang fused mhc"):
        assert text in chart.read_text()
    assert "repeats a piece and batch" in wavefill("bench --load", other, other).err


@pytest.mark.parametrize(
    "option",
    [
        "--context 64", "--longest 64", "--uneven", "--mix 8x64", "--context-limit 64",
        "--kv-cache-dtype fp8", "--page-size 2", "--no-tables", "--confine 8", "--as-sm120",
        "--stock flashmla", "--stock vllm,sglang", "--tp 4,16",
        "--batch 4096 --draft-tokens 2", "--layer block,c4", "--layer indexer,block",
        "--layer block --model glm-5", "--layer block --model llama-3-8b",
    ],
)  # fmt: skip
def test_an_option_that_does_not_apply_is_named(wavefill, option):
    done = wavefill(f"bench --layer block {option}")
    assert (done.status, done.out) == (2, "") and option.split()[0] in done.err


RTX, FLASH = GPUS["rtx-pro-6000"], "deepseek-v4-flash"
SIZES = {"hidden": 512, "q_rank": 512, "o_rank": 512, "index_heads": 16}
RACES = piece_races(v4_pieces(heads=8, groups=1, ratios=(4, 128), **SIZES), RTX, "sglang")


@pytest.fixture
def raced(stock, launches):
    """Runs one piece's race. Stock takes 10 us, and ours `our_us(rows, tile)`."""

    def run(kind, our_us, thorough=False):
        def in_turns(contenders):
            run.timed.append(contenders)
            rows = len(contenders[None][0].args[0])
            return {tile: our_us(rows, tile) if tile else 10.0 for tile in contenders}

        bench = SimpleNamespace(
            gpu=RTX, device=torch.device("cpu"), thorough=thorough, in_turns=in_turns,
            is_busy=lambda: False, skip=lambda _, failure: str(failure),
        )  # fmt: skip
        return [
            each.outcome for each in run_races([r for r in RACES if r.spec.kind == kind], bench)
        ]

    run.timed = []
    return run


def test_a_piece_needs_a_clear_lead_and_is_not_timed_past_its_first_loss(raced, tmp_path):
    entries = raced("wo_b", lambda rows, _: 9.0 if rows < 8 else 9.6)
    assert {e.batch: (e.use_stock, bool(e.us)) for e in entries} == {
        1: (False, True), 4: (False, True), 8: (True, True), 16: (True, False), 32: (True, True),
    }  # fmt: skip
    assert all(len(calls) == 12 for each in raced.timed for calls in each.values())
    write_table(empty_table(RTX, "3.6.0").with_entries(entries), tmp_path / "table.json")
    assert read_table(tmp_path / "table.json").all_entries == entries


def test_a_thorough_race_keeps_the_fastest_tile_at_every_row_count(raced):
    entries = raced("wo_b", lambda _, tile: 11.0 if tile.columns == 32 else 12.0, thorough=True)
    assert [(e.tile.columns, e.us) for e in entries] == [(32, {"alone": 11.0})] * 5


@pytest.mark.parametrize(("kind", "products"), [("c4_wqkv_a", 4), ("c128_wqkv_a", 1)])
def test_stock_is_charged_only_for_what_a_step_waits_for(raced, launches, kind, products):
    raced(kind, lambda *_: 20.0)
    (stock_calls, our_calls), *others = (each.values() for each in raced.timed)
    assert not others and len(stock_calls[0]()) == products and len(our_calls[0]()) > 1
    launches.seen.clear()
    for call in our_calls:
        call()
    assert len({*launches.seen}) == 12  # Each layer has weights of its own, which are cold.


def test_a_race_with_a_wrong_side_has_no_entry(raced, launches, stock):
    stock.dsv4.fused_rope_inplace = lambda *_, inverse: rope(*_, inverse=False)
    launches.spoil = lambda plan: 1.01
    (of_stock,), (of_ours,) = (raced(kind, lambda *_: 1.0) for kind in ("wo_a", "hyper_connection"))
    assert "stock is wrong by" in of_stock and "our kernel is wrong by 0.01" in of_ours


@pytest.mark.parametrize(
    ("model", "layer", "engine", "release", "gpu", "stocks"),
    [
        (FLASH, None, "sglang", "0.5.17", RTX, ["sglang"] * 8),
        (FLASH, ["block"], "sglang", "1.0.1", RTX, ["sglang_fused_mhc"] + ["sglang"] * 7),
        (FLASH, None, "vllm", "", RTX, ["vllm"] * 8),
        (FLASH, None, "sglang", "1.0.1", GPUS["h200"], []),
        (FLASH, ["c4"], "sglang", "1.0.1", RTX, []),
        ("llama-3-8b", None, "sglang", "1.0.1", RTX, []),
    ],
)  # fmt: skip
def test_tune_races_what_a_server_would(monkeypatch, model, layer, engine, release, gpu, stocks):
    monkeypatch.setattr(command, "installed_versions", lambda: {"sglang": release})
    args = SimpleNamespace(model=model, tp=[4], layer=layer, stock=None)
    assert [each.stock for each in command.races(args, load_model(model), engine, gpu)] == stocks
