"""The Rust HTTP server in SGLang's wheel, for a scheduler that the test stands in for."""

import inspect
from contextlib import contextmanager
from unittest import mock

from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.managers.scheduler import RustServer


@contextmanager
def rust_server(args):
    placement = {}
    if "ranks" in inspect.signature(runtime_context.publish).parameters:
        placement["ranks"] = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(args, role="scheduler", **placement)
    scheduler = mock.MagicMock(
        server_args=args, model_config=ModelConfig.from_server_args(args), tokenizer=None,
        max_total_num_tokens=1024, max_req_len=1024, max_req_input_len=1023, page_size=256,
        load_snapshot_writer=None, rust_server_endpoints=[],
    )  # fmt: skip
    sizes = dict.fromkeys(("dp_size", "pp_size", "tp_size", "attn_tp_size", "attn_cp_size"), 1)
    scheduler.ps.configure_mock(tp_rank=0, **sizes)
    scheduler.rust_server_tokenizer_path.return_value = ""
    scheduler.kv_events_publisher.local_kv_event_sources.return_value = []
    # It would pin this thread to a core, and on a failure signal the parent process.
    with (
        mock.patch.object(RustServer, "_fail_fatally", create=True),
        mock.patch("os.sched_setaffinity"),
    ):
        server = RustServer.launch(scheduler)
        try:
            yield server
        finally:
            server.server.shutdown()
