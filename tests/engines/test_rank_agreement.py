"""Two real ranks reach the same verdict on the fused block, whatever differs between them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ab.servers import free_port
from tests.helpers import run_python

RANK = """
import json, sys, time, torch.distributed as dist
from sglang_wavefill.engines.common import peers
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=2)
peers.SILENCE_SECONDS = 2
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


@pytest.mark.full
def test_both_ranks_get_only_what_both_proposed():
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        ranks = pool.map(
            lambda rank: run_python("-c", RANK, rank, port, GLOO_SOCKET_IFNAME="lo"), range(2)
        )
    for done in ranks:
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == {
            "alike": {"a": "1", "b": "2"},
            "another launch": {"a": "1"},
            "a failed check": {"b": "2"},
            "turned off": {},
            "an exception": {},
            "a long compile": {"a": "1", "b": "2"},
            "a long load": {"a": "1", "b": "2"},
            "late": {},
        }
