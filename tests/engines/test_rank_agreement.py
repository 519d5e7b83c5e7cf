"""Two real ranks reach the same verdict on the fused block, whatever differs between them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ab.servers import free_port
from tests.helpers import run_python

JOIN = """
import json, sys, time, torch.distributed as dist
from sglang_wavefill.engines.common import peers
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=2)
peers.SILENCE_SECONDS = 2
"""
PROPOSALS = """
both, verdicts = {"a": "1", "b": "2"}, {}

def agree(topic, propose_on_rank_1, before=lambda: None, after=lambda: None):
    dist.barrier()
    if rank == 0:
        verdicts[topic] = peers.agree(topic, both.copy)
        after()
    else:
        before()
        try:
            verdicts[topic] = peers.agree(topic, propose_on_rank_1)
        except ZeroDivisionError:
            verdicts[topic] = {}

agree("alike", both.copy)
agree("another launch", lambda: both | {"b": "3"})
agree("a failed check", lambda: {"b": "2"})
agree("turned off", dict)
agree("an exception", lambda: 1 / 0)
agree("a long compile", lambda: time.sleep(3) or both)
agree("a long load", both.copy, before=lambda: peers.announce("a long load") or time.sleep(3))
# Rank 1 does not begin until rank 0 has given up on it.
agree("late", both.copy, before=dist.barrier, after=dist.barrier)
dist.barrier()
print(json.dumps(verdicts))
"""
# Rank 0 finds its tables at once. Rank 1 outlasts the silence, and then has a result of its own.
BLOCKS = """
from dataclasses import replace
from types import SimpleNamespace
from sglang_wavefill.engines.common.block import fused, start
from sglang_wavefill.ops.block.config import KernelConfig
from sglang_wavefill.ops.block.plan import SWITCHES
from sglang_wavefill.ops.block.wins import flash_pieces
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.race.block import piece_races
from sglang_wavefill.settings import load_settings
from sglang_wavefill.tables.entries.block import PieceEntry
from sglang_wavefill.tables.lookup import TunedTables

class Block(fused.FusedBlock):
    _captures_decode = _swaps = None
    _switches = SWITCHES

def started(topic, wins, sms=114, seconds=0):
    start.TOPIC, tables, settings = topic, TunedTables(), load_settings({})
    gpu, specs = replace(GPUS["h100"], sms=sms), flash_pieces(16)
    layers = SimpleNamespace(specs=specs, instances=lambda _: iter(()))
    blocks = []

    def build():
        races = piece_races(specs, gpu, "sglang")
        blocks.append(Block(SimpleNamespace(forward=print), layers, gpu, None, races, tables))
        return blocks[-1]

    dist.barrier()
    races = start.races_of_block(build, settings)
    time.sleep(seconds)
    for race in (race for race in races if race.spec.kind in wins):
        for rows in race.batches:
            columns = wins[race.spec.kind].get(rows)
            tables.add([PieceEntry(
                piece=race.spec, batch=rows, tile=KernelConfig(columns or 16, max(rows, 8)),
                use_stock=not columns, stock=race.stock, us={}, stock_us={},
            )], "a race")
    return start.start_block("SGLang", build, settings), blocks[-1].launches()

def up_to(most):
    return {rows: 16 for rows in (1, 4, 8, 16, 32) if rows <= most}

early = {"wq_b": up_to(16), "wo_a": up_to(4), "wo_b": up_to(32)}
late = {"wq_b": up_to(8), "wqkv_a": up_to(32), "wo_b": up_to(32) | {16: 32}}
results = [
    started("near ties", late, seconds=3) if rank else started("near ties", early),
    started("no result", {} if rank else early),
    # Rank 0 has the shipped wins and the switches. Rank 1's card must race.
    started("two cards", {"wo_a": up_to(4)}) if rank else started("two cards", {}, sms=132),
]
dist.barrier()
print(json.dumps(results))
"""


def on_two_ranks(program):
    """Return the JSON that each prints last."""
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        ranks = [*pool.map(
            lambda rank: run_python("-c", JOIN + program, rank, port, GLOO_SOCKET_IFNAME="lo"),
            range(2),
        )]  # fmt: skip
    assert not any(done.returncode for done in ranks), [done.stderr for done in ranks]
    return [json.loads(done.stdout.splitlines()[-1]) for done in ranks]


@pytest.mark.full
def test_both_ranks_get_only_what_both_proposed():
    for verdicts in on_two_ranks(PROPOSALS):
        assert verdicts == {
            "alike": {"a": "1", "b": "2"},
            "another launch": {"a": "1"},
            "a failed check": {"b": "2"},
            "turned off": {},
            "an exception": {},
            "a long compile": {"a": "1", "b": "2"},
            "a long load": {"a": "1", "b": "2"},
            "late": {},
        }


@pytest.mark.full
def test_ranks_with_other_tables_keep_the_launches_that_they_have_in_common():
    first, second = on_two_ranks(BLOCKS)
    assert [launches for _, launches in first] == [launches for _, launches in second]
    near_ties, no_result, two_cards = (description for description, _ in first)
    assert "(wq_b at 1-8 rows, wo_b at 1-8 and 17-32 rows)" in near_ties
    assert no_result.startswith("stock block (another rank does not run it")
    assert second[1][0] == "stock block (it has not been raced against stock on this GPU)"
    assert "(wo_a at 1-4 rows)" in two_cards
