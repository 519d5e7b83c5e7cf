"""Two real ranks launch the indexer alike at every batch size, whatever their tables say."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ab.servers import free_port
from tests.helpers import run_python

RANK = """
import json, sys, time, torch, torch.distributed as dist
from dataclasses import replace
from sglang_wavefill.engines.common import peers, sparse
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.indexer import scorer
from sglang_wavefill.ops.indexer.config import candidate_configs
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse import decoder
from sglang_wavefill.ops.sparse.spec import SparseSpec
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.race.indexer import indexer_races
from sglang_wavefill.race.sparse import sparse_races
from sglang_wavefill.settings import Settings
from sglang_wavefill.tables.entries.indexer import IndexerEntry
from sglang_wavefill.tables.lookup import TunedTables

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=2)
peers.SILENCE_SECONDS = 60
scorer.check_plan = lambda *_: 0.0
SPEC, SWA, found = IndexerSpec(4), SparseSpec(4, 128), {}
CONFIGS = [*candidate_configs(SPEC, SM90)]
WON = {1: 1, 4: 1, 8: 1, 16: 1}

def start(name, results_on_rank_1=WON, has_indexer=True, seconds=0, is_sound=True):
    # A result is the place of the winning config, or None where stock won.
    def open_tables(*_):
        time.sleep(seconds * rank)
        tables = TunedTables()
        tables.add([
            IndexerEntry(
                layer=SPEC, batch=batch, tiling=CONFIGS[place or 0], use_stock=place is None,
                stock="deepgemm", us={}, stock_us={}, context_limit=1,
            )
            for batch, place in (results_on_rank_1 if rank else WON).items()
        ], "a race")
        return tables

    def check_configs(configs, *_, **__):
        if rank and not is_sound:
            raise Unsupported("it is wrong")
        return configs, 0.0

    sparse.open_tables, decoder.check_configs = open_tables, check_configs
    races = sparse_races([SWA], "sglang", "flashmla", 16, tokens=len(found) + 1)
    indexers = indexer_races([SPEC] * (has_indexer or not rank), "sglang", "deepgemm", 16, 1)
    layers = sparse.SparseLayers("", [SWA], [64], races)
    settings = Settings.model_construct(sm_count=2)
    dist.barrier()
    started = time.monotonic()
    try:
        indexer = sparse.start_sparse(layers, indexers.copy, torch.device("cpu"), settings).indexer
    except Unsupported:
        indexer = None
    assert time.monotonic() - started < 50, "it waited for a rank that had nothing to propose"
    batches = (1, 2, 4, 8, 12, 16, 2_000) if indexer else ()
    plans = [indexer._agreement.plan(batch, SPEC) for batch in batches]
    found[name] = [CONFIGS.index(plan.config) if plan.route.ours else None for plan in plans]

start("alike")
start("another route", WON | {16: None})
start("another config", WON | {4: 2})
start("no result", {})
start("no indexer", has_indexer=False)
start("no attention", is_sound=False)
peers.SILENCE_SECONDS = 2
start("a long race", seconds=4)
dist.barrier()
print(json.dumps(found))
"""


@pytest.mark.full
def test_a_batch_is_ours_on_both_ranks_or_on_neither():
    port = free_port()

    def run(rank):
        return run_python("-c", RANK, rank, port, GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET=1)

    with ThreadPoolExecutor(2) as pool:
        ranks = pool.map(run, range(2))
    for done in ranks:
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == {
            "alike": [1, 0, 1, 1, 0, 1, None],
            "another route": [1, 0, 1, 1, None, None, None],
            "another config": [1, 0, 0, 1, 0, 1, None],
            "no result": [],
            "no indexer": [],
            "no attention": [],
            "a long race": [1, 0, 1, 1, 0, 1, None],
        }
