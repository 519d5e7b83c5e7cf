"""The fused block inside vLLM's own V4 model."""

import pytest
import torch
import vllm

from sglang_wavefill.engines.common import tables
from sglang_wavefill.engines.common.block import fused, start
from sglang_wavefill.engines.common.block.layers import source_digest
from sglang_wavefill.engines.common.status import publisher
from sglang_wavefill.engines.vllm import compat
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block import plan as planner
from sglang_wavefill.ops.block.config import default_config
from sglang_wavefill.ops.block.plan import SETTING
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.sparse.decoder import SparseDecoder
from sglang_wavefill.race.block import BlockRace
from sglang_wavefill.race.process import Result
from sglang_wavefill.tables.entries.block import PieceEntry

from .engine import spy
from .indexer_engine import deepgemm_calls  # noqa: F401
from .v4_model import attention, model_module, rig_on_a_cpu

PIECES = ["hyper_connection", "wqkv_a", "c4_wqkv_a", "c128_wqkv_a"]
PIECES += ["wq_b", "indexer_wq_b", "wo_a", "wo_b"]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setenv(SETTING, "on")
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    monkeypatch.setattr(SparseDecoder, "_measure_error", lambda *_: 0.0)  # Its check is slow.
    with rig_on_a_cpu() as rig:
        yield rig


@pytest.fixture
def unchecked(monkeypatch):
    """The interpreter takes many seconds over the start-up check."""
    monkeypatch.setattr(fused, "check_piece", lambda *_: 0.0)


def test_the_digest_is_this_releases():
    assert compat.V4_SOURCE_DIGESTS[source_digest(model_module, attention)] == vllm.__version__


def test_every_piece_runs_and_the_step_matches_stock(unchecked, rig, tmp_path):
    stock = rig.build(tmp_path).step(3, "NONE", capturing=False)
    calls = {"post_and_pre": 5, "fp8_linear": 10, "float32_linear": 3, "wo_a": 3}
    assert rig.stock_calls == calls
    ours = rig.step(3)
    assert not +rig.stock_calls and publisher.status.fused_block == {3: PIECES}
    for result, expected in zip(ours, stock, strict=True):
        assert result.dtype == expected.dtype and relative_error(result, expected.double()) < 0.03

    # A piecewise graph also serves prefill. It shows too that nothing was left swapped.
    assert all(map(torch.equal, rig.step(3, "PIECEWISE"), stock)) and rig.stock_calls == calls


def test_the_check_passes_beside_vllms_own_sequences(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "MAX_ROWS", 2)
    checks = spy(monkeypatch, fused, "check_piece")
    collectives = spy(monkeypatch, attention.RowParallelLinear, "forward")
    monkeypatch.setattr("sglang_wavefill.engines.vllm.block.model.WATCHED_METHODS", ())
    rig.build(tmp_path)
    assert all(f"{kind} at 1-2 rows" in publisher.status.detail for kind in PIECES)
    assert [plan.label for plan, *_ in checks] == PIECES and not collectives


def test_by_default_only_the_measured_pieces_run(unchecked, rig, tmp_path, monkeypatch):
    monkeypatch.delenv(SETTING)
    monkeypatch.setattr(planner, "is_measured", lambda _: True)
    monkeypatch.setattr(planner, "measured_wins", lambda _: {"wo_b": range(1, 5)})
    rig.build(tmp_path).step(3)
    assert publisher.status.fused_block == {3: ["wo_b"]}


def test_a_piece_that_was_not_timed_is_raced_and_then_runs(unchecked, rig, tmp_path, monkeypatch):
    def results(races, **_):
        for race, rows in ((each, n) for each in races for n in each.batches):
            yield Result(race, PieceEntry(
                piece=race.spec, batch=rows, tile=default_config(race.spec, rows, 2),
                use_stock=race.spec.kind != "wo_b" or rows > 4, stock=race.stock,
                us={}, stock_us={},
            ))  # fmt: skip

    def complete_tables(tuned_tables, races, cache, _run):
        raced.extend(race for race in races if isinstance(race, BlockRace))
        complete(tuned_tables, raced, cache, results)

    raced, complete = [], tables.complete_tables
    monkeypatch.delenv(SETTING)
    monkeypatch.setenv("SGLANG_WAVEFILL_CACHE_DIR", str(tmp_path / "races"))
    monkeypatch.setattr(tables, "complete_tables", complete_tables)
    rig.build(tmp_path).step(3)
    assert [(race.spec.kind, race.stock) for race in raced] == [(kind, "vllm") for kind in PIECES]
    assert publisher.status.fused_block == {3: ["wo_b"]}
    assert "(wo_b at 1-4 rows)" in publisher.status.detail


def test_only_the_piece_with_another_layout_stays_stock(unchecked, rig, tmp_path, wavefill_log):
    def repack(model):
        weight = model.model.layers[2].attn.wo_b.weight
        weight.data = weight.data.view(torch.int32)

    rig.before_start = repack
    rig.build(tmp_path)
    assert "wo_a at" in publisher.status.detail and "wo_b at" not in publisher.status.detail
    assert any("keeping the stock wo_b: wo_b's weight must be" in line for line in wavefill_log())


def hook_a_linear(model):
    model.model.layers[1].attn.indexer.weights_proj.register_forward_hook(lambda *_: None)


def patch_the_output(model):
    layer = model.model.layers[0].attn
    layer._o_proj = layer._o_proj


def shard_the_rows(model):
    model.model.layers[0].use_sequence_parallel = True


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (hook_a_linear, "", "ReplicatedLinear has a forward hook"),
        (patch_the_output, "", "_o_proj has been patched"),
        (shard_the_rows, "", "sequence parallelism is not served"),
        (id, "--cpu-offload-gb 1", "weight offloading is not served"),
        (id, "--enforce-eager", "decode is not captured in full CUDA graphs"),
    ],
)
def test_what_it_does_not_know_keeps_the_stock_block(rig, tmp_path, change, flags, reason):
    rig.before_start = change
    assert "forward" not in vars(rig.build(tmp_path, *flags.split()).model)
    assert publisher.status.state == "active" and reason in publisher.status.detail


def test_strict_stops_a_server_that_asked_for_it_in_vain(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_WAVEFILL_STRICT", "1")
    monkeypatch.setattr(compat, "V4_SOURCE_DIGESTS", {})
    with pytest.raises(Unsupported, match=f"{SETTING}=on, but .* not that of a tested release"):
        rig.build(tmp_path)


def test_a_rank_whose_attention_is_stock_tells_the_others(rig, tmp_path, monkeypatch):
    proposals = []
    monkeypatch.setattr(start, "agree", lambda _, propose: proposals.append(propose()))
    rig.before_start = lambda model: setattr(model.model.layers[0].attn, "kv_cache_dtype", "auto")
    rig.build(tmp_path)
    assert publisher.status.state == "stock" and proposals == [{}]
