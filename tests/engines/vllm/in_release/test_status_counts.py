"""Steps are counted through vLLM's own dispatch, capture and replay. Only the graph is fake."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families
from vllm.config import CUDAGraphMode
from vllm.entrypoints.serve.instrumentator.metrics import attach_router
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import cudagraph_utils

from sglang_wavefill.engines.common.counter import StepCounter, step_counter
from sglang_wavefill.engines.vllm import metrics
from sglang_wavefill.engines.vllm.publish import read_replica
from sglang_wavefill.ops.dense import decoder
from sglang_wavefill.planner.plan import Route
from tests.helpers import assert_matches

from . import dense_engine as dense
from . import engine

OURS, ROUTED = ("ours", "", ""), ("stock", "routed", "slower")
NGRAM = "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 1}'


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    vars(step_counter).update(vars(StepCounter()))
    monkeypatch.setenv("SGLANG_WAVEFILL_ROUTE", "ours")
    monkeypatch.setenv("SGLANG_WAVEFILL_SHARE_PREFIXES", "off")
    # The interpreter is slow, and other tests run both of these.
    monkeypatch.setattr(decoder, "check_key", lambda *_, **__: 0.0)
    monkeypatch.setattr(TritonAttentionImpl, "forward", mock.Mock())
    for owner, name in (
        *((torch.cuda, name) for name in ("CUDAGraph", "graph")),
        *((cudagraph_utils, name) for name in ("graph_capture", "capture_pool", "current_stream")),
        (cudagraph_utils, "current_platform"),
    ):
        monkeypatch.setattr(owner, name, mock.MagicMock(), raising=False)
    real = decoder.plan_dense

    def plan_dense(gpu, spec, batch, *args, **options):
        plan = real(gpu, spec, batch, *args, **options)
        return replace(plan, route=Route(False, "slower")) if batch in (1, 4) else plan

    monkeypatch.setattr(decoder, "plan_dense", plan_dense)


class Runner:
    """One attention layer under vLLM's manager of graphs, which holds batches of 2 and 4."""

    def __init__(self, folder, *flags):
        self.server = dense.fill_caches(
            dense.gqa_server(folder, *dense.EXACT_STOCK, *flags, layers=[{}])
        )
        self.config, self.worker = self.server.config, self.server.worker
        self.tokens = 1 + self.config.num_speculative_tokens
        self.config.compilation_config.cudagraph_capture_sizes = [2, 4]
        self.config.compilation_config.decode_cudagraph_capture_request_sizes = [2, 4]
        self.worker.model_runner = self
        with mock.patch.object(engine.Worker, "compile_or_warm_up_model", lambda _: self.warm_up()):
            self.worker.compile_or_warm_up_model()

    def warm_up(self):
        self.graphs = self.captured(cudagraph_utils.ModelCudaGraphManager, self.attend)
        self.graphs.hidden_states = torch.zeros(4)
        self.captured(cudagraph_utils.CudaGraphManager, lambda _: None)  # A draft model's.
        self.step(*[self.tokens] * 2)

    def captured(self, kind, model):
        lengths = self.tokens if engine.OLDEST else {self.tokens: engine.MAX_REQUESTS}
        graphs = kind(self.config, self.server.device, CUDAGraphMode.FULL_DECODE_ONLY, lengths)
        cudagraph_utils.CudaGraphManager.capture(
            graphs, lambda shape, **_: lambda _: model([self.tokens] * shape.num_reqs)
        )
        return graphs

    def attend(self, queries):
        self.batch = self.server.batch([9] * len(queries), queries)
        self.inputs = dense.gqa_inputs(self.server, sum(queries))
        with self.server.running(self.batch):
            self.result = self.server.layers[0](*self.inputs)

    def execute_model(self, step, dummy_run=False):
        queries = [*step.num_scheduled_tokens.values()]
        uniform = queries[0] if len(set(queries)) == 1 else None
        shape = self.graphs.dispatch(len(queries), sum(queries), uniform, 0)
        if shape.cg_mode == CUDAGraphMode.FULL:
            self.graphs.run_fullgraph(shape)
        else:
            self.attend(queries)

    def step(self, *queries, **options):
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = {str(request): n for request, n in enumerate(queries)}
        step.total_num_scheduled_tokens = sum(queries)
        step.scheduled_spec_decode_tokens = {
            name: [0] * (n - 1) for name, n in step.num_scheduled_tokens.items()
            if 1 < n <= self.tokens
        }  # fmt: skip
        self.execute_model(step, **options)

    def status(self):
        return read_replica([self.worker.check_health()])

    def counted(self):
        steps = self.status().ranks[0].steps
        return {(c.route, c.reason, c.detail): (c.steps, c.tokens) for c in steps}


class OlderRunner(Runner):
    """The same under the dispatcher of 0.26's other runner, which MoE and hybrid models get."""

    def _determine_batch_execution_and_padding(self, queries, **options):
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        runner = SimpleNamespace(
            **vars(self.config), vllm_config=self.config, cudagraph_dispatcher=self.dispatcher,
            uniform_decode_query_len=1, _is_uniform_decode=GPUModelRunner._is_uniform_decode,
            input_batch=SimpleNamespace(lora_id_to_lora_request={}),
            _pad_for_sequence_parallelism=int,
        )  # fmt: skip
        return GPUModelRunner._determine_batch_execution_and_padding(
            runner, sum(queries), len(queries), queries, max(queries), False, **options
        )

    def warm_up(self):
        from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

        self.dispatcher = CudagraphDispatcher(self.config)
        self.dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_DECODE_ONLY)
        for queries in ([1] * 4, [1] * 2):
            self._determine_batch_execution_and_padding(queries)
            self.attend(queries)

    def execute_model(self, step, dummy_run=False):
        queries = [*step.num_scheduled_tokens.values()]
        if self._determine_batch_execution_and_padding(queries)[0] != CUDAGraphMode.FULL:
            self.attend(queries)


@pytest.mark.parametrize("kind", [Runner, OlderRunner] if engine.OLDEST else [Runner])
def test_each_step_counts_its_real_tokens_under_what_ran(kind, tmp_path, monkeypatch):
    runner = kind(tmp_path)
    launches = engine.spy(monkeypatch, decoder, "launch_dense")
    runner.step(1, 1, dummy_run=True)
    runner.step(5, 3)
    assert runner.counted() == {}
    for requests in (1, 3, 2):  # These are padded to 2, 4 and 2.
        runner.step(*[1] * requests)
    runner.step(1, 1, 6)
    mixed = {("stock", "mixed", ""): (1, 2)}
    assert not launches and runner.counted() == {OURS: (2, 3), ROUTED: (1, 3)} | mixed
    runner.step(*[1] * 5)  # No graph holds so many.
    assert len(launches) == 1 and runner.counted()[OURS] == (3, 8)
    q = runner.inputs[0].unflatten(1, (dense.HEADS, dense.DIM))
    reference = dense.gqa_reference(runner.server.layers[0], runner.batch, q)
    assert_matches(runner.result, reference.flatten(1))


def test_a_verify_counts_its_drafts_and_a_step_without_them_is_stock(tmp_path):
    runner = Runner(tmp_path, *NGRAM)
    for queries in ((2, 2), (2, 1), (1, 1), (2, 6)):
        runner.step(*queries)
    stock = {("stock", "no_drafts", ""): (2, 5), ("stock", "mixed", ""): (1, 2)}
    assert runner.counted() == {OURS: (1, 4)} | stock


@pytest.fixture
def scrape():
    """A function that serves vLLM's own `/metrics` behind our middleware, and reads it."""
    earlier = set(REGISTRY._collector_to_names)

    def read(client, name):
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
        samples = (each for family in families for each in family.samples if each.name == name)
        return {tuple(v for _, v in sorted(each.labels.items())): each.value for each in samples}

    def serve(ask):
        attach_router(app := FastAPI())
        app.add_middleware(metrics.RefreshMetrics, ask=ask)
        return partial(read, TestClient(app))

    yield serve
    for collector in REGISTRY._collector_to_names.keys() - earlier:
        REGISTRY.unregister(collector)


def test_a_scrape_asks_the_workers_but_not_every_time(tmp_path, scrape, monkeypatch):
    runner, clock = Runner(tmp_path), mock.Mock(monotonic=lambda: 0)
    monkeypatch.setattr(metrics, "time", clock)
    read = scrape(mock.AsyncMock(side_effect=lambda: [runner.status()] * 2))
    assert read("vllm:wavefill_active") == {("0", "0"): 1, ("0", "1"): 1}
    assert read("vllm:wavefill_plan_ours")["4", "4/2x128", "0", "1"] == 0
    runner.step(1, 1, 1)
    assert not any(read("vllm:wavefill_decode_tokens").values())
    clock.monotonic = lambda: metrics.COUNTS_REPORT_S
    assert read("vllm:wavefill_decode_tokens")["0", "routed", "1", "stock"] == 3


@pytest.mark.parametrize(
    "ask", [mock.AsyncMock(side_effect=Exception), partial(asyncio.sleep, 1e6)]
)
def test_a_dead_or_stuck_engine_still_serves_its_own_metrics(ask, scrape):
    assert scrape(ask)("python_info")
