"""The log line, and the status as it travels from the workers to vLLM's HTTP server."""

import logging
from importlib import import_module
from types import SimpleNamespace

import pytest
import vllm
from fastapi import FastAPI
from fastapi.testclient import TestClient
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.serial_utils import run_method

from sglang_wavefill.engines.vllm import publish
from sglang_wavefill.engines.vllm.support import STATUS_PATH
from sglang_wavefill.log import logger
from sglang_wavefill.status import ServerStatus

from . import dense_engine as dense
from . import engine


@pytest.fixture(autouse=True)
def unpublished(monkeypatch):
    module = import_module(publish.ROUTERS[0])
    monkeypatch.setattr(module, publish.ROUTERS[1], lambda app: None)
    publish.publish_status.cache_clear()


def ask(workers):
    """Each worker stands for a data-parallel replica."""

    async def call(method, name, *, engine):
        assert method == "collective_rpc"
        return [run_method(engine, name, (), {})]

    assert AsyncMPClient._call_utility_async.__code__.co_varnames[:3] == (
        "self",
        "method",
        "engine",
    )
    app, client = FastAPI(), SimpleNamespace(core_engines=workers, _call_utility_async=call)
    app.state.engine_client = SimpleNamespace(engine_core=client)
    getattr(import_module(publish.ROUTERS[0]), publish.ROUTERS[1])(app)
    return TestClient(app).get(STATUS_PATH)


def test_an_active_server_logs_through_vllm_and_reports_its_plans(tmp_path, wavefill_log):
    server = dense.fill_caches(dense.gqa_server(tmp_path))
    with server.running(server.batch([5, 9])):
        server.layers[0](*dense.gqa_inputs(server, 2))
    assert logger.parent is logging.getLogger("vllm")
    assert wavefill_log()[0].startswith("wavefill active: version")
    assert f"vLLM {vllm.__version__}" in wavefill_log()[0]

    replicas = ServerStatus.model_validate(ask([server.worker] * 2).json()).replicas
    assert [rank.problem for replica in replicas for rank in replica.ranks] == [None, None]
    assert [layer.layer for layer in replicas[0].ranks[0].plans[2]] == ["4/2x128"]


def test_a_server_that_kept_vllms_own_worker_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engine.resolve(tmp_path, engine.LLAMA, *engine.FLAG)
    (replica,) = ServerStatus.model_validate(ask([]).json()).replicas
    assert "VLLM_BATCH_INVARIANT" in replica.ranks[0].problem


def test_a_server_without_the_flag_has_no_such_route(tmp_path):
    engine.resolve(tmp_path, engine.LLAMA)
    assert ask([]).status_code == 404


def test_a_node_that_was_started_without_the_flag_is_named(tmp_path):
    ours = dense.gqa_server(tmp_path).worker
    replicas = ServerStatus.model_validate(
        ask([ours, object.__new__(engine.Worker)]).json()
    ).replicas
    assert [replica.ranks[0].state for replica in replicas] == ["active", "silent"]
