"""The dense and sharing races, with our real kernels, a float64 rival and a test's stopwatch."""

from argparse import Namespace
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sglang_wavefill.bench import racing, runner
from sglang_wavefill.bench.dense import command
from sglang_wavefill.bench.dense import race as dense
from sglang_wavefill.bench.dense.measure import DenseBench
from sglang_wavefill.bench.dense.mixes import parse_mix
from sglang_wavefill.bench.dense.step import random_step
from sglang_wavefill.bench.race import run_races
from sglang_wavefill.bench.sharing import race as sharing
from sglang_wavefill.engines.sglang.defaults import dense_backend
from sglang_wavefill.errors import BadInput, Unsupported, WrongKernel
from sglang_wavefill.models.checkpoint import load_model
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.ops.dense.plan import max_partitions, plan_dense
from sglang_wavefill.ops.dense.spec import DenseSpec, SharingSpec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import NO_OVERRIDES
from sglang_wavefill.race.base import GRAPH_BATCHES, SPECULATIVE_BATCHES
from sglang_wavefill.race.dense import DenseRace, Serving, batches_up_to
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import DEVICE

H100, RTX = GPUS["h100"], GPUS["rtx-pro-6000"]
SMALL_GPU = replace(H100, sms=2)
SMALL, LLAMA = DenseSpec(2, 1, 32, 32), DenseSpec(32, 8, 128, 128)
FP8 = {"cache_dtype": "float8_e4m3fn", "live_scales": True}


def race_of(spec=SMALL, engine="sglang", shares=False, **serving):
    return DenseRace(
        spec=spec, engine=engine, stock="fa3", batches=(2,), shares=shares,
        serving=Serving(**{"context_limit": 40} | serving),
    )  # fmt: skip


def in_float64(step):
    """A stock kernel that reads only the table, and so checks how a step lays out its pages."""
    spec = step.spec

    def attend(cache):
        out = []
        for row, q in enumerate(step.q.double()):
            request, token = divmod(row, spec.tokens)
            seen = step.contexts[request] - spec.tokens + token + 1
            k, v = (
                each.double()[step.table[request].long()].flatten(0, 1)[:seen][-spec.window :]
                .repeat_interleave(spec.group, 1)
                for each in cache
            )  # fmt: skip
            logits = torch.einsum("hd,thd->ht", q, k) * step.scale
            weights = (step.cap * (logits / step.cap).tanh() if step.cap else logits).exp()
            total = weights.sum(1) + (0 if step.sinks is None else step.sinks.exp())
            out.append(torch.einsum("ht,thd->hd", weights / total[:, None], v))
        return torch.stack(out)

    return attend


@pytest.fixture
def track(monkeypatch):
    """`track.us(contender, mix)` is the stopwatch. `track.timed` lists what it was asked."""
    track = SimpleNamespace(us=None, timed=[], mix=None)

    def step(spec, serving, engine, mix, device):
        track.mix = mix
        return random_step(spec, serving, engine, mix, device)

    def in_turns(contenders, heat):
        track.timed += [(each, track.mix.name) for each in contenders]
        return {each: track.us(each, track.mix) for each in contenders}

    def run(race, thorough=False):
        (result,) = run_races([race], racing.RaceBench(SMALL_GPU, thorough))
        return result.outcome

    timer = SimpleNamespace(
        in_turns=in_turns, read_rates=lambda: (1e4, 1e4), microseconds=lambda _: 1.0
    )
    monkeypatch.setattr(runner, "Timer", lambda: timer)
    monkeypatch.setattr(runner, "current_device", lambda: torch.device(DEVICE))
    for module in (dense, sharing):
        monkeypatch.setattr(module, "random_step", step)
    for baselines in dense.BASELINES.values():
        monkeypatch.setitem(baselines, "fa3", in_float64)
    monkeypatch.setattr(dense, "SHORT_CONTEXT", 8)
    monkeypatch.setattr(dense, "partitionings", lambda *_: [2, 1])
    track.run = run
    return track


@pytest.mark.parametrize(
    "race",
    [
        race_of(replace(SMALL, window=9, tokens=3), capped=True, sinks_dtype="float32"),
        race_of(DenseSpec(4, 2, 32, 32, fp8=True), "vllm", page_size=16, heads_first=True,
                narrow_q=True, **FP8),
        race_of(DenseSpec(2, 1, 48, 32, mla=True), "vllm", page_size=16, lse=True,
                dtype="float16", cache_dtype="float16"),
    ],
    ids=str,
)  # fmt: skip
def test_both_sides_are_right_and_ours_has_the_servers_kernel_key(track, race, monkeypatch):
    keys = set()
    monkeypatch.setattr(decoder.DenseDecoder, "_check_once", lambda _, key: keys.add(key))
    track.us = lambda contender, _: 20.0 if contender == "stock" else 10.0
    entry = track.run(race)
    assert (entry.use_stock, entry.speedup, entry.spec, entry.stock) == (False, 2, race.spec, "fa3")
    (key,) = keys
    shown = ("dtype", "cache_dtype", "capped", "sinks_dtype", "live_scales", "lse")
    for name in shown:
        assert str(getattr(key, name)).removeprefix("torch.") == str(getattr(race.serving, name))
    assert not key.masked
    assert {mix for _, mix in track.timed} == {"2x40"}, "so clear a win needs no other mix"


@pytest.mark.parametrize(
    ("planned", "other", "parts", "use_stock"),
    [(10.0, 10.0, 2, True), (9.0, 8.9, 2, False), (10.5, 9.0, 1, False), (30.0, 20.0, 1, True)],
)
def test_a_tie_goes_to_stock_or_to_the_planners_launch(track, planned, other, parts, use_stock):
    track.us = lambda contender, _: {2: planned, 1: other, "stock": 10.0}[contender]
    entry = track.run(race_of())
    assert (entry.parts, entry.use_stock) == (parts, use_stock)


def test_a_loss_on_other_contexts_outweighs_a_small_lead(track):
    track.us = lambda who, mix: 10.0 if who == "stock" else 9.8 if mix.name == "2x40" else 12.0
    entry = track.run(race_of())
    assert entry.use_stock and [*entry.stock_us] == ["2x40", "2x8", "40+1x8"]


@pytest.mark.parametrize(("engine", "use_stock"), [("sglang", False), ("vllm", True)])
def test_vllm_charges_us_for_preparing_the_step(track, engine, use_stock):
    track.us = lambda who, _: {"stock": 10.0, "preparation": 16.0}.get(who, 9.7)
    assert track.run(race_of(engine=engine)).use_stock == use_stock


@pytest.mark.full
@pytest.mark.parametrize(("unshared", "use_stock"), [(10.0, False), (10.2, True)])
def test_shared_prefixes_break_a_tie_but_excuse_no_loss(track, unshared, use_stock):
    track.us = lambda who, mix: 10.0 if who == "stock" else 6.0 if mix.shared else unshared
    assert track.run(race_of(shares=True, context_limit=160)).use_stock == use_stock


def test_a_wrong_side_gives_no_entry(track, monkeypatch):
    monkeypatch.setitem(dense.BASELINES["sglang"], "fa3", lambda s: lambda c: -in_float64(s)(c))
    assert "fa3 is wrong" in track.run(race_of())
    monkeypatch.setattr(decoder, "launch_dense", lambda _, out, *__, **___: out.zero_())
    with pytest.raises(WrongKernel, match=r"parts. is wrong"):
        track.run(race_of())
    assert not track.timed


@pytest.mark.parametrize("spec", [SMALL, DenseSpec(2, 1, 48, 32, mla=True, tokens=2)], ids=str)
def test_the_benchmark_hands_its_inputs_to_the_same_baselines(track, spec, monkeypatch):
    monkeypatch.setattr(decoder, "check_key", lambda *_, **__: 0.0)
    bench = DenseBench(Settings.model_construct(sm_count=2), {"fa3": "vllm"}, 16, e5m2=False)
    row = bench.measure(spec, parse_mix("40+9"), sweep=False)
    assert row.relative_error["fa3"] == 0 and not row.skipped


@pytest.mark.parametrize("spec", [LLAMA, replace(LLAMA, window=4_096, tokens=4)], ids=str)
@pytest.mark.parametrize("limit", [2_000, 131_072])
def test_every_mix_fits_the_memory_and_the_context_limit(spec, limit):
    race = race_of(spec, shares=True, context_limit=limit, page_size=16)
    for batch in SPECULATIVE_BATCHES:
        mixes = [*map(parse_mix, dense.mixes(race, plan_dense(H100, spec, batch)))]
        assert not mixes[0].shared and mixes[-1].shared % 16 == 0
        assert bool(mixes[-1].shared) == (batch > 1 and not spec.window)
        for mix in mixes:
            lengths = mix.lengths()
            stored = sum(map(spec.keys_at, lengths)) - (batch - 1) * mix.shared
            assert len(lengths) == batch and max(lengths) <= limit
            assert stored * spec.kv_heads * spec.key_bytes <= racing.MAX_KEY_BYTES


@pytest.mark.parametrize("gpu", [H100, RTX], ids=str)
@pytest.mark.parametrize("spec", [LLAMA, DenseSpec(16, 1, 576, 512, mla=True)], ids=str)
def test_the_planners_partitions_come_first_among_a_few_legal_ones(gpu, spec):
    for batch in GRAPH_BATCHES:
        plan = plan_dense(gpu, spec, batch)
        counts = dense.partitionings(plan)
        assert counts[0] == plan.partitions and 2 <= len(counts) == len({*counts}) <= 16
        assert {*counts} <= {*range(1, max_partitions(spec, NO_OVERRIDES) + 1)}


def test_no_route_is_reported_past_the_largest_batch_that_is_raced():
    assert (batches_up_to(40)[-1], batches_up_to(4_096)[-1]) == (40, 512)


def points(tall, reread, fixed, noise=(0,) * 6):
    """The three mixes of a race, on a card that reads 1,000 keys in a microsecond."""
    errors = iter(noise)
    for own, prefix in ((256, 8_192), (8_192, 256), (256, 256)):
        distinct, repeated, items = prefix + 16 * own, 15 * prefix, prefix + 64 + 16 * own
        costs = fixed + tall * items, distinct + reread * repeated
        times = (4 + cost / 1e3 + next(errors) for cost in costs)
        yield sharing.Point(distinct, repeated, items, *times)


def test_the_fit_finds_a_cards_costs_and_adds_a_margin():
    costs = sharing.fit_costs([*points(1.5, 0.6, 3_000)])
    assert costs == pytest.approx((1.5 * sharing.MARGIN, 0.6, 3_000 * sharing.MARGIN))


def test_noise_barely_moves_the_fit_which_never_promises_more_than_was_timed():
    for noise in torch.randn(50, 6, generator=torch.Generator().manual_seed(0)) * 0.1:
        timed = [*points(1.5, 0.6, 3_000, noise.tolist())]
        tall, reread, fixed = sharing.fit_costs(timed)
        assert 1.5 < tall < 1.65 and 0.58 < reread < 0.62 and 2_500 < fixed < 3_800
        for point in timed:
            promised = point.distinct + reread * point.repeated - fixed - tall * point.item_keys
            assert promised / 1e3 < point.unshared_us - point.shared_us


def test_times_that_do_not_grow_with_the_keys_are_refused():
    with pytest.raises(Unsupported, match="no longer"):
        sharing.fit_costs([each._replace(unshared_us=5.0) for each in points(1, 0.6, 0)])


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(("tall", "shares"), [(1.0, True), (3.0, False)])
def test_the_sharing_race_decides_a_servers_plans(track, monkeypatch, tall, shares):
    def us(how, mix):
        keys = sum(mix.lengths())
        return (keys if how == "unshared" else tall * (keys - 2 * mix.shared)) / 100

    saved, real_run = [], decoder.DenseDecoder.run

    def run(self, *arguments, **options):
        saved.append(int(self.key_counts[1]))
        return real_run(self, *arguments, **options)

    monkeypatch.setattr(decoder.DenseDecoder, "run", run)
    monkeypatch.setattr(sharing, "LONGEST_STRETCH", 512)
    track.us, (_, race) = us, with_sharing([race_of(shares=True)], SMALL_GPU)
    entry = track.run(replace(race, batches=(3,)))
    assert saved[-1] == 2 * (512 + 256 + 256), "only the shared side of each mix saved reads"
    tables = TunedTables()
    tables.add([entry.model_copy(update={"batch": race.batches[0]})], "the race")
    planned = plan_dense(RTX, SMALL, 8, tuned_tables=tables).sharing
    assert (planned and planned.tall_cost) == (entry.tall_cost if shares else None)


def tune_races(model, engine="sglang", gpu=H100, **options):
    defaults = dict.fromkeys(("layer", "stock", "kv_cache_dtype", "context_limit"))
    args = Namespace(**defaults | options, model=model, tp=[1], batch=[8, 1], draft_tokens=1)
    return command.races(args, load_model(model), engine, gpu)


def test_tune_races_each_kind_of_layer_and_the_sharing_of_full_ones():
    *layers, shared = tune_races("gemma-3-12b")
    assert {race.spec.kind for race in layers} == {"full", "window"}
    assert {race.batches for race in layers} == {(1, 8)}
    assert shared.spec == SharingSpec(next(race.spec for race in layers if not race.spec.window))
    assert tune_races("deepseek-v4-flash") == tune_races("llama-3-8b", layer=["indexer"]) == []
    with pytest.raises(BadInput, match="--stock takes one of"):
        tune_races("llama-3-8b", stock=["fa2"])


@pytest.mark.parametrize("gpu", [H100, RTX], ids=str)
@pytest.mark.parametrize("cache", ["auto", "fp8_e5m2"])
@pytest.mark.parametrize(
    ("model", "architecture"),
    [("llama-3-8b", "Llama"), ("deepseek-v2-lite", "DeepseekV2"), ("gpt-oss-120b", "GptOss")],
)
def test_tunes_default_rival_is_the_backend_that_the_check_expects(model, architecture, cache, gpu):
    race = tune_races(model, gpu=gpu, kv_cache_dtype=cache)[0]
    args = Namespace(attention_backend=None, kv_cache_dtype=cache)
    expected = dense_backend(args, architecture, race.spec.mla, gpu)
    assert race.stock.removeprefix("sglang_") == expected


def test_the_command_line_names_every_baseline():
    assert {engine: {*names} for engine, names in command.RIVALS.items()} == {
        engine: {*baselines} for engine, baselines in dense.BASELINES.items()
    }
