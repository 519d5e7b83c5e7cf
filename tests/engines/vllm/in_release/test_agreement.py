"""What a worker tells the other ranks while it loads, so that none gives up on it or hangs."""

import json

import pytest
from torch.distributed import HashStore
from vllm.v1.worker.gpu_worker import Worker

from sglang_wavefill.engines.common import peers
from sglang_wavefill.engines.vllm.worker import WavefillWorker
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.status import KEY

from . import engine
from .indexer_engine import drafting

TOPICS = "indexer/3", "fused_block"


@pytest.fixture
def store(monkeypatch):
    """That of rank 0 of two."""
    store = HashStore()
    monkeypatch.setattr(peers, "_store", lambda: store)
    monkeypatch.setattr(peers, "_world_size", lambda: 2)
    monkeypatch.setattr(peers.dist, "get_rank", lambda: 0)
    return store


def load(monkeypatch, tmp_path, store, install):
    def load_weights(_):
        assert store.check([f"{KEY}/{topic}/begun/0" for topic in TOPICS])

    monkeypatch.setattr(Worker, "load_model", load_weights)
    monkeypatch.setattr(WavefillWorker, "_install", install)
    worker = object.__new__(WavefillWorker)
    worker.vllm_config = engine.resolve(tmp_path, engine.LLAMA, *drafting(3))
    worker.load_model()


@pytest.mark.parametrize("agreed", [{}, {"batch": "ours"}])
def test_a_worker_always_answers_but_changes_no_verdict(tmp_path, monkeypatch, store, agreed):
    def install(*_):
        for topic in TOPICS if agreed else ():
            store.set(f"{KEY}/{topic}/done/1", json.dumps(agreed))
            assert peers.agree(topic, agreed.copy) == agreed
        raise Unsupported("it is only a test")

    load(monkeypatch, tmp_path, store, install)
    monkeypatch.setattr(peers.dist, "get_rank", lambda: 1)
    for topic in TOPICS:
        assert store.check([f"{KEY}/{topic}/done/0"])
        assert peers.agree(topic, lambda: {"batch": "ours"}) == agreed
