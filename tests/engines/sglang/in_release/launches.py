"""Runs SGLang's own launch up to where it would start schedulers. It loads no plugin itself.

As a program, it writes the arguments that `launch_server(ServerArgs(...))` would give them.
"""

import pickle
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from sglang.srt import plugins
from sglang.srt.entrypoints import engine
from sglang.srt.server_args import ServerArgs


class Launched(Exception):
    pass


@contextmanager
def without_side_effects():
    """SGLang would set this process's limits, signal handlers and log handlers."""
    with (
        mock.patch.object(engine, "_set_envs_and_config"),
        mock.patch.object(engine, "configure_logger"),
        mock.patch.object(engine.Engine, "shutdown"),
        mock.patch.object(engine.atexit, "register"),
    ):
        yield


def schedulers_arguments(launch, *arguments, **options):
    def stop(args, *_, **__):
        raise Launched(pickle.dumps(args))

    with (
        without_side_effects(),
        mock.patch.object(engine.Engine, "_launch_scheduler_processes", stop),
    ):
        try:
            launch(*arguments, **options)
        except Launched as launched:
            return pickle.loads(launched.args[0])


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server

    assert not plugins._plugins_loaded
    args = ServerArgs(model_path=sys.argv[1], device="cuda", attention_backend="wavefill")
    Path(sys.argv[2]).write_bytes(pickle.dumps(schedulers_arguments(launch_server, args)))
