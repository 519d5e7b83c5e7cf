"""Turns the options of `wavefill ab` into a host, prompts and empty results, or refuses them."""

import argparse
import os
import resource
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from sglang_wavefill import __version__
from sglang_wavefill.deploy.command import read_launch
from sglang_wavefill.deploy.secrets import redacted
from sglang_wavefill.engines.common.args import FLAGS_VARIABLE, UNKNOWN, ServeCommand
from sglang_wavefill.engines.common.http import Prompt
from sglang_wavefill.engines.registry import engine_of, launch_end
from sglang_wavefill.errors import BadInput, Failed
from sglang_wavefill.printing import say

from .arms import Arm, choose_arms
from .prompts import lengths_of, random_prompts, read_prompts
from .results import Results, Workload
from .servers import CommandHost, Host, RunningServers, Urls
from .systemd import Service, SystemdUnit

# This is one past the end of a page, so that a prefix cache can serve all but the last token.
PROMPT_TOKENS = 2_049
MAX_TOKENS_IN_ALL = 1 << 27
SPARE_FILES = 128


def empty_results(args: argparse.Namespace) -> Results:
    """Return results that hold the options' workload and arms, and no runs yet."""
    own_file = isinstance(args.prompts, Path)
    if own_file and (args.prompt_tokens or args.fresh_prompts):
        raise BadInput("--prompt-tokens and --fresh-prompts are not for a file of prompts")
    workload = Workload(
        concurrency=sorted(args.concurrency), requests_per_slot=args.requests,
        new_tokens=args.tokens, prompts=str(args.prompts), fresh_prompts=args.fresh_prompts,
        prompt_tokens=None if own_file else args.prompt_tokens or PROMPT_TOKENS,
    )  # fmt: skip
    return Results(
        format_version=1, kind="ab", command=shlex.join(["wavefill", *redacted(args.words)]),
        started=datetime.now(timezone.utc).isoformat(" ", "seconds"), wavefill=__version__,
        restarts=bool(args.command or args.unit), rounds=args.rounds, workload=workload,
        arms=choose_arms(args.baseline, args.arm, args.control),
    )  # fmt: skip


def allow_open_files(work: Workload) -> None:
    """Raise the limit on open files to allow a socket for each slot.

    A server that we start inherits the limit, and needs it too.
    """
    slots = max(work.concurrency)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A slot may open its next socket before its last has closed.
    if hard < (needed := 2 * slots + SPARE_FILES):
        raise BadInput(f"concurrency {slots} needs {needed} open files, but `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def prompts_of(work: Workload) -> list[Prompt]:
    """Read or generate the workload's prompts."""
    slots = max(work.concurrency)
    if not work.prompt_tokens:
        if not Path(work.prompts).exists():
            raise BadInput(f"--prompts {work.prompts} is not even, uneven, shared or a file")
        return read_prompts(Path(work.prompts), slots * work.requests_per_slot)
    count = slots * (work.requests_per_slot if work.fresh_prompts else 1)
    if count * work.prompt_tokens > MAX_TOKENS_IN_ALL:
        raise BadInput(f"the prompts would have more than {MAX_TOKENS_IN_ALL:,} tokens in all")
    lengths = lengths_of(slots, work.prompt_tokens, work.prompts == "uneven")
    return random_prompts(lengths, "", work.prompts == "shared")


def serve_command_of(
    command: Sequence[str], engine: str | None = None, files: Sequence[Path] = ()
) -> ServeCommand:
    """Find the engine and its arguments, as far as a command, its script or a unit shows them."""
    try:
        launch = read_launch(files, command, {**os.environ, FLAGS_VARIABLE: ""})
    except (BadInput, Failed, OSError) as error:
        if files or not launch_end(command):
            say(
                f"The server is started as it is, though its arguments were not read: {error}. "
                "If need be, give --engine, --url and WAVEFILL_API_KEY"
            )
        return engine_of(command, engine).command(command, os.environ)
    return engine_of(launch.words, engine).command(launch.words, launch.exported)


def host_of(args: argparse.Namespace, arms: Sequence[Arm], logs: Path) -> tuple[Host, str | None]:
    """Return the `Host` that the options describe, and any API key that its command shows."""
    if args.command and args.unit:
        raise BadInput("give a serve command or --unit, not both")
    if args.user and not args.unit:
        raise BadInput("--user is for --unit")
    if not (args.command or args.unit):
        return _running_servers(args, arms), None
    if len(args.url) > 1 or len(args.status_url) > 1:
        raise BadInput("a command or a unit takes one --url, and one --status-url")
    if args.unit and not (args.url or args.status_url):
        raise BadInput("--unit needs the --url at which it serves")
    service = Service(args.unit.strip(), args.user) if args.unit else None
    serve_command = serve_command_of(args.command, args.engine, service.files() if service else ())
    # A --url beside a command that has its own port may be a router in front of it.
    by_command = args.command and (serve_command.port or not args.url)
    status = (args.status_url or ([serve_command.url] if by_command else args.url))[0]
    urls = Urls(load=(args.url or [status])[0], status=status)
    commands = {
        arm.name: serve_command.switched(args.command, arm.flags, ours=arm.backend == "wavefill")
        for arm in arms
    }
    api_key = None if UNKNOWN in (serve_command.api_key or "") else serve_command.api_key
    if service:
        return SystemdUnit(service, commands, urls), api_key
    for arm in arms:
        _require_variables_to_arrive(arm, args.command)
    return CommandHost(commands, urls, logs), api_key


def _require_variables_to_arrive(arm: Arm, command: Sequence[str]) -> None:
    """Raise `BadInput` if the command's script would override one of the arm's variables.

    A running server reports only our settings, so other variables can be checked only here.
    """
    try:
        launch = read_launch([], command, {**os.environ, FLAGS_VARIABLE: "", **arm.environment})
    except (BadInput, Failed, OSError):
        return
    for name, value in arm.environment.items():
        if not (found := launch.variables.get(name)) or UNKNOWN in found.text:
            continue
        # A virtual environment only puts its own folder before the arm's PATH.
        if found.text != value and not found.text.endswith(os.pathsep + value):
            raise BadInput(f"{found.where} sets {name}, which would override arm `{arm.name}`")


def _running_servers(args: argparse.Namespace, arms: Sequence[Arm]) -> RunningServers:
    if not args.url:
        raise BadInput("give a serve command after `--`, a --unit, or a --url for each arm")
    names = [arm.name for arm in arms]
    for option, urls in (("--url", args.url), ("--status-url", args.status_url or args.url)):
        if len(urls) != len(arms):
            raise BadInput(f"give one {option} for each arm, in this order: {', '.join(names)}")
    return RunningServers(
        dict(zip(names, map(Urls, args.url, args.status_url or args.url), strict=True))
    )
