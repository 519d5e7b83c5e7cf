"""The races of sparse attention and the indexer, on the interpreter and against a stopwatch."""

import argparse
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sglang_wavefill.bench import runner
from sglang_wavefill.bench.indexer import command as indexer_command
from sglang_wavefill.bench.indexer import race as indexer_race
from sglang_wavefill.bench.racing import RaceBench
from sglang_wavefill.bench.sparse import command as sparse_command
from sglang_wavefill.bench.sparse import race as sparse_race
from sglang_wavefill.bench.sparse.baselines import baseline_for
from sglang_wavefill.bench.sparse.measure import Case, Workload
from sglang_wavefill.cli.options import add_model_arguments
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.config import candidate_configs
from sglang_wavefill.ops.indexer.params import IndexerParams
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.reference import indexer_reference
from sglang_wavefill.ops.indexer.spec import KEY_BYTES, IndexerSpec
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.ops.sparse.spec import TYPICAL, SparseSpec, dsa_spec, v4_specs
from sglang_wavefill.planner.devices import GPUS, SM120
from sglang_wavefill.race.indexer import indexer_races
from sglang_wavefill.race.sparse import RIVALS, sparse_races
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import DEVICE

SMALL = replace(GPUS["h100"], sms=2)
C4, DSA = SparseSpec(4, 64, 64, 4), dsa_spec(4, 64, fp8=True)


@pytest.fixture
def track(monkeypatch):
    """Stock takes 10 us and has an error of `track.error`. We take `track.ours(launch)`."""
    track = SimpleNamespace(ours=lambda launch: 8.0, error=0.0, timed=[], heats=[])

    def in_turns(contenders, heat):
        track.timed.append([*contenders])
        track.heats.append(heat)
        is_schedule = len(contenders) == 1
        return {
            key: 10.0 if isinstance(key, str) else 1.0 if is_schedule else track.ours(key)
            for key in contenders
        }

    def attention(problem):
        return lambda caches: replace(problem, caches=caches).reference() * (1 + track.error)

    def logits(q, pages, weights, lengths, table, *_):
        step = IndexerParams(q[:, 0], pages.flatten(1), weights, lengths, table)
        return indexer_reference(step) * (1 + track.error)

    monkeypatch.setattr(runner, "Timer", lambda: SimpleNamespace(in_turns=in_turns))
    monkeypatch.setattr(runner, "current_device", lambda: torch.device(DEVICE))
    monkeypatch.setattr(decoder, "check_configs", lambda configs, key, **_: (tuple(configs), 0.0))
    monkeypatch.setattr(scorer, "check_plan", lambda plan, device: 0.0)
    monkeypatch.setattr(sparse_race, "FIELD_SIZES", {False: (3, 2)})
    monkeypatch.setattr(sparse_race, "baseline_for", lambda *_: attention)
    tilelang = SimpleNamespace(tilelang_fp8_paged_mqa_logits=logits)
    monkeypatch.setitem(sys.modules, f"{runner.OPS}.dsa.tilelang_kernel", tilelang)
    return track


def race_attention(spec, rows, tokens=1, gpu=SMALL):
    (race,) = sparse_races([spec], "sglang", "flashmla", rows, tokens)
    return sparse_race.prepare(race, RaceBench(gpu, thorough=False))(rows)


def race_indexer(batch=2):
    (race,) = indexer_races([IndexerSpec(4)], "sglang", "tilelang", batch, 1_024)
    return indexer_race.prepare(race, RaceBench(SMALL, thorough=False))(batch)


def tables_of(entry):
    tuned_tables = TunedTables()
    tuned_tables.add([entry], "the race")
    return tuned_tables


@pytest.mark.parametrize(
    ("spec", "tokens", "gpu"), [(C4, 1, SMALL), (DSA, 2, replace(SMALL, architecture=SM120))]
)
def test_the_fastest_launch_is_planned_on_a_card_that_we_never_measured(track, spec, tokens, gpu):
    track.ours = lambda launch: 2.0 if launch == track.timed[0][-1] else 9.0
    entry = race_attention(spec, 2, tokens, gpu)
    plan = plan_sparse(gpu, spec, 2, tuned_tables=tables_of(entry))
    fastest = track.timed[0][-1]
    assert track.heats[0] and not any(track.heats[1:]), "no brief timing may decide a route"
    assert (plan.launch.config.name, plan.launch.split) == (fastest.config.name, fastest.split)
    assert plan.route.ours and entry.runs_on(gpu.architecture) and entry.speedup == 5
    assert [*entry.us] == [*entry.stock_us] == [each.name for each in spec.context_mix()]
    assert not plan_sparse(gpu, spec, 2).route.ours


def test_a_tie_goes_to_stock(track):
    track.ours = lambda _: 9.95
    assert race_attention(C4, 1).use_stock and race_indexer().use_stock


def test_a_wrong_kernel_on_either_side_gives_no_result(track, monkeypatch):
    track.error = 0.5
    for race in (lambda: race_attention(C4, 1), race_indexer):
        with pytest.raises(Unsupported, match=r"(flashmla|tilelang) is wrong"):
            race()
    track.error = 0.0
    monkeypatch.setattr(decoder, "launch_sparse", lambda _q, _c, _s, out, *_, **__: out.zero_())
    monkeypatch.setattr(scorer, "launch_indexer", lambda _, out, *__, **___: out.zero_())
    for race in (lambda: race_attention(C4, 1), race_indexer):
        with pytest.raises(Unsupported, match=r"our kernel .* is wrong"):
            race()


def test_the_indexers_faster_config_is_planned(track):
    _, second, *_ = candidate_configs(IndexerSpec(4), SMALL.architecture)
    track.ours = lambda config: 5.0 if config == second else 12.0
    plan = plan_indexer(SMALL, IndexerSpec(4), 2, tuned_tables=tables_of(race_indexer()))
    assert plan.route.ours and plan.config == second


def test_a_large_batch_keeps_its_lengths_in_a_pool_of_bounded_size(monkeypatch):
    monkeypatch.setattr(sparse_race, "MAX_KEY_BYTES", 1 << 20)
    (race,) = sparse_races([DSA], "vllm", "flashinfer_pow2", 64)
    case = Case(DSA, 64, TYPICAL)
    problem = sparse_race.scaled_up(sparse_race.sample_of(race, torch.device(DEVICE)), case)
    (cache,) = problem.caches
    assert cache.pages.nbytes <= 1 << 20 < case.key_bytes and (cache.lengths == 64).all()
    assert len(cache.indices.unique()) == cache.slots == cache.indices.max() + 1
    scales = cache.pages.view(-1, 656)[:, 512:528].view(torch.float32)
    assert (scales.log2() % 1 == 0).all()
    assert Workload(case, problem).error_of(lambda _: problem.reference()) == 0


def test_the_indexers_contexts_are_shortened_to_fit():
    spec = IndexerSpec(64, ratio=1)
    mixes = {batch: indexer_race._context_mix(spec, batch, 163_840) for batch in (1, 512)}
    assert [*mixes[1]][-2:] == [(65_536, 65_536, "long"), (1_024, 163_840, "uneven")]
    assert [each.name for each in mixes[512]] == ["typical", "short", "uneven"]
    assert next(iter(mixes[512])).usual * 512 * KEY_BYTES <= indexer_race.KEY_BUDGET
    assert sum(mixes[512].values()) == pytest.approx(1)


def test_races_span_a_servers_rows_and_v41_takes_c4s():
    swa, c4 = sparse_races(v4_specs(16, {0, 1, 2}, 512, 4_096), "sglang", "flashinfer", 8, 3)
    assert (swa.spec.kind, c4.spec) == ("swa", SparseSpec(16, 128, 512, 4))
    assert c4.batches == (1, *range(3, 25, 3)) and c4.window_page == 256
    assert sparse_races([C4], "vllm", "flashmla", 4_096)[0].batches[-1] == 512
    assert sparse_races([C4], "sglang", "sglang_torch", 8)[0].batches == ()


def tuned_races(command, model, engine, gpu, **options):
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    defaults = {"tp": [4], "batch": [1, 8, 512], "layer": None, "stock": None}
    args = argparse.Namespace(**vars(parser.parse_args(["--model", model])) | defaults | options)
    return command.races(args, load_model(model), engine, GPUS[gpu])


@pytest.mark.parametrize(
    ("model", "engine", "gpu", "attention", "indexer"),
    [
        ("deepseek-v4-flash", "sglang", "h100", "flashmla", "deepgemm"),
        ("deepseek-v4-flash", "sglang", "rtx-pro-6000", "flashinfer", "tilelang"),
        ("deepseek-v4-flash", "vllm", "rtx-pro-6000", "vllm_flashinfer", "deepgemm"),
        ("glm-5", "sglang", "h100", "fa3", "deepgemm"),
        ("glm-5", "sglang", "rtx-pro-6000", "flashinfer", "deepgemm"),
        ("deepseek-v3.2", "vllm", "rtx-pro-6000", "flashinfer_pow2", "deepgemm"),
    ],
)
def test_tune_races_each_engines_default(model, engine, gpu, attention, indexer):
    for command, stock in ((sparse_command, attention), (indexer_command, indexer)):
        races = tuned_races(command, model, engine, gpu)
        assert {(race.stock, race.batches) for race in races} == {(stock, (1, 8, 512))}


def test_tune_races_only_what_is_asked_for_and_can_be_called():
    v4 = "deepseek-v4-flash", "vllm", "h100"
    assert not tuned_races(sparse_command, *v4, layer=["indexer"])
    assert not tuned_races(indexer_command, *v4, layer=["c4"])
    assert not tuned_races(indexer_command, "deepseek-v4.1-flash", "sglang", "h100")
    verifies = tuned_races(indexer_command, *v4, draft_tokens=2, batch=[1, 8])
    assert [(race.stock, race.batches) for race in verifies] == [
        ("deepgemm", (1, 8, 16)),
        ("deepgemm_together", (1, 8)),
    ]
    for command, stock in ((sparse_command, "sglang_triton"), (indexer_command, "tilelang")):
        with pytest.raises(BadInput, match="--stock takes one of"):
            tuned_races(command, *v4, stock=[stock])


def test_every_rival_has_a_baseline():
    for engine, layouts in RIVALS.items():
        for layout, names in layouts.items():
            spec = replace(C4, layout=layout)
            assert all(callable(baseline_for(name, spec, engine)) for name in names)
