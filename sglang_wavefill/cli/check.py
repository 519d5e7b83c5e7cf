"""Say what a server would run, before it is restarted; or with --url, what one is running."""

import argparse
from pathlib import Path

from sglang_wavefill.engines.registry import ENGINES
from sglang_wavefill.errors import BadInput
from sglang_wavefill.planner.devices import GPUS

from .options import one_of, server_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("command", nargs="*", metavar="-- ARGUMENT", help="a serve command, or arguments of one")
    add("--env-file", "--script", "--unit-file", dest="files", type=Path, action="append",
        default=[], metavar="FILE", help="read, never run; may be repeated")  # fmt: skip
    add("--model", help="a folder or a preset (default: the command's)")
    add("--engine", type=one_of(ENGINES), help="sglang or vllm, where no command shows it")
    add("--gpu", type=one_of(GPUS), help=f"{', '.join(GPUS)} (default: this machine's)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--what-if", action="store_true", help="check a script or unit as if it had our flag")
    mode("--expect-stock", action="store_true", help="pass only without our flag, for a rollback")
    mode("--at-start", action="store_true", help="in a script: fail only if wavefill would stop it")
    add("--url", type=server_url, help="ask a running server instead")
    add("--allow-idle", action="store_true", help="with --url, pass a prefill server or lost race")
    add("--json", action="store_true", help="print JSON in place of text")


def run(args: argparse.Namespace) -> None:
    offline = args.files, args.command, args.model, args.gpu, args.what_if, args.at_start
    if args.url and any(offline):
        raise BadInput("--url asks the server, and takes no files, command, --model or --gpu")
    if args.url and args.expect_stock:
        from sglang_wavefill.deploy.check_stock import check_stock

        check_stock(args)
    elif args.url:
        from sglang_wavefill.deploy.check_live import check_live

        check_live(args)
    else:
        from sglang_wavefill.deploy.check import check_offline

        check_offline(args)
