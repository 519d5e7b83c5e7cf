"""Runs the `wavefill` command.

It exits 0 on success, 1 for a failed check, and 2 for bad input or a check that cannot tell.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from sglang_wavefill import __version__
from sglang_wavefill.deploy.secrets import redacted
from sglang_wavefill.errors import BadInput, Failed, Unsupported

from . import ab, bench, check, demo, files, plan, report, tune

COMMANDS = {"plan": plan, "check": check, "bench": bench, "tune": tune, "ab": ab, "demo": demo}
COMMANDS |= {"files": files, "report": report}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("wavefill", description="Wave-aware decode attention.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in COMMANDS.items():
        # An abbreviation would let `plan --context` pass for `--context-limit`.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    args, unknown = parser.parse_known_args(words, argparse.Namespace(words=words))
    if unknown:  # They may be a serve command, with its keys, that lacks its `--`.
        parser.error(f"unrecognized arguments: {' '.join(redacted(unknown))}")
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (BadInput, Failed, OSError, Unsupported) as error:
        print(f"wavefill: {error}", file=sys.stderr)
        return 1 if isinstance(error, Failed | Unsupported) else 2
    except KeyboardInterrupt:
        return 130
    return 0
