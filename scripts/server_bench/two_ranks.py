"""Real two-rank servers on one GPU. Their answers are real, and their times mean nothing.

NCCL refuses two ranks on one card unless it takes them for two hosts. So each rank is a node with a
host id of its own, and they talk over loopback sockets.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from server import Server, free_port
from vllm_server import VllmServer

ONE_CARD = {
    "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip
MODES = {"tp": "--tp 2", "dp": "--tp 2 --dp 2 --enable-dp-attention"}
# Data-parallel attention also takes some ports after the one that it is given.
RENDEZVOUS_PORTS = 32
# So many prompts in a row belong to one data-parallel rank. A batch of them leaves the other idle.
PROMPTS_IN_A_ROW = 4


class TwoRanks(Server):
    def reports(self) -> list[str]:
        """Return our log lines, after `wavefill check` confirms that both ranks decode with us."""
        done = subprocess.run(self._check_command(), capture_output=True, text=True, check=False)
        if "wavefill is active on all 2 rank(s)." not in done.stdout:
            raise self.failure(f"wavefill check said: {done.stdout}{done.stderr}")
        return super().reports()


class ContextParallelVllmServer(TwoRanks, VllmServer):
    VARIABLES: ClassVar[dict[str, str]] = VllmServer.VARIABLES | ONE_CARD | {
        "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    }  # fmt: skip

    def _start(self, command: list[str], environment: dict[str, str]) -> None:
        flags = " -tp 2 -dcp 2 --nnodes 2 --disable-custom-all-reduce"
        self.flags += flags
        command += [*flags.split(), "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        for rank in range(2):
            node = [*command, "--node-rank", str(rank), *["--headless"] * rank]
            super()._start(node, environment | {"NCCL_HOSTID": f"rank{rank}"})


class TwoRankServer(TwoRanks):
    VARIABLES: ClassVar[dict[str, str]] = Server.VARIABLES | ONE_CARD | {
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    }  # fmt: skip

    def __init__(self, args: Any, *rest: Any, **options: Any) -> None:
        self._mode, self._places = args.ranks, {}
        super().__init__(args, *rest, **options)

    def _start(self, command: list[str], environment: dict[str, str]) -> None:
        flags = f" {MODES[self._mode]} --nnodes 2 --disable-custom-all-reduce --skip-server-warmup"
        self.flags += flags
        self.READY = (f"Uvicorn running on http://127.0.0.1:{self.port}",)
        command += [*flags.split(), "--dist-init-addr", f"127.0.0.1:{free_port(RENDEZVOUS_PORTS)}"]
        nodes = [
            (
                [*command, "--node-rank", str(rank), "--port", str(port)],
                environment | {"NCCL_HOSTID": f"rank{rank}"},
            )
            for rank, port in enumerate((self.port, free_port()))
        ]
        super()._start(*nodes[1])
        self._first_node = nodes[0]

    def wait_until_ready(self) -> None:
        """Start the first node once the second is under way, and wait for both.

        The second node checks that the first one's ports are free, so it must be ahead.
        """
        self.wait_for("server_args=")
        super()._start(*self._first_node)
        super().wait_until_ready()

    def prefill(self, inputs: list[list[int]]) -> None:
        """Prefill in the same batches in every arm, so that their caches are rounded alike.

        Data-parallel ranks batch prompts as they happen to arrive, so there each goes alone.
        """
        for batch in [inputs] if self._mode == "tp" else ([each] for each in inputs):
            self.generate(batch, 1)

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        """Generate, sending each prompt to the data-parallel rank that has its prefix cached."""
        generate = super().generate
        if self._mode == "tp":
            return generate(inputs, new_tokens, **options)
        places = [self._places.setdefault(tuple(each), len(self._places)) for each in inputs]
        ranks = [place // PROMPTS_IN_A_ROW % 2 for place in places]

        def on_rank(rank: int) -> Any:
            own = [each for each, its in zip(inputs, ranks, strict=True) if its == rank]
            return iter(own and generate(own, new_tokens, routed_dp_rank=rank, **options))

        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(on_rank, (0, 1)))
        return [next(answers[rank]) for rank in ranks]
