"""`wavefill ab`, from its options to its exit status."""

import argparse
import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

from sglang_wavefill.deploy.client import open_session
from sglang_wavefill.errors import BadInput, Failed
from sglang_wavefill.json_files import read_record
from sglang_wavefill.printing import say

from . import logs, report, setup
from .chart import draw
from .experiment import Experiment
from .results import Results
from .summary import Summary, answer_failures, speed_failures, summarise
from .systemd import SystemdUnit
from .text import as_text

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Writer = Callable[[Path], None]


def run_ab(args: argparse.Namespace) -> None:
    """Run an A/B or load a saved one, write and print its results, and raise if it failed."""
    stop = None
    if args.load:
        if args.command or args.unit or args.url:
            raise BadInput("--load shows saved results, and takes no servers")
        file = args.load / report.JSON_NAME if args.load.is_dir() else args.load
        results, folder = read_record(file, Results, "the results of `wavefill ab`"), args.out
    else:
        results = setup.empty_results(args)
        folder = args.out or Path(f"wavefill-ab-{datetime.now():%Y%m%d-%H%M%S}")
        stop = _run_experiment(args, results, folder)

    summary = summarise(results)
    # Each output is tried whatever became of the others, so that a full disk loses no result.
    errors = {path: _write(path, write) for path, write in _files(args, results, summary, folder)}
    lost = "; ".join(filter(None, errors.values()))
    text = "" if args.json else as_text(results, summary)
    if args.json or (folder and errors.get(folder / report.JSON_NAME)):
        text += report.as_json(results)
    if folder and not errors[folder / report.HTML_NAME]:
        say(f"The report is {folder / report.HTML_NAME}")
    stop = stop or _failure(args, results, summary)
    try:
        print(text, end="", flush=True)
    finally:  # The exit status must be right even if the reader has closed the pipe.
        if stop and lost:
            say(f"wavefill: {lost}")
        if stop or lost:
            raise stop or OSError(lost)


def _files(
    args: argparse.Namespace, results: Results, summary: Summary, folder: Path | None
) -> Iterator[tuple[Path, Writer]]:
    """Yield each file that the options ask for, with the function that writes it."""
    if folder:
        if not args.load:
            yield folder / report.JSON_NAME, partial(report.save_json, results)
        yield folder / report.HTML_NAME, partial(report.save_html, results, summary)
    if args.chart:
        yield args.chart, partial(draw(results, summary).savefig, dpi=110)


def _write(path: Path, write: Writer) -> str | None:
    """Write one file, and return the message of any error instead of raising it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None


def _failure(args: argparse.Namespace, results: Results, summary: Summary) -> Failed | None:
    """Return the error to exit with, if answers differ or the gate fails.

    Only this command's `--no-answers` excuses untested answers, also in saved results.
    """
    failures = [*answer_failures(summary, must_agree=bool(args.gate) and not args.no_answers)]
    if args.gate:
        failures += speed_failures(results, summary, args.gate)
    prefix = "the gate failed: " if args.gate else ""
    return Failed(prefix + "; ".join(failures)) if failures else None


def _run_experiment(
    args: argparse.Namespace, results: Results, folder: Path
) -> BaseException | None:
    """Fill in `results`, and return any exception that ended the experiment early.

    With no results to show, the exception is raised instead. The servers are gone either way.
    """
    file, log_folder = folder / report.JSON_NAME, folder / "logs"
    host, api_key = setup.host_of(args, results.arms, log_folder)
    prompts = setup.prompts_of(results.workload)
    if file.exists():
        raise BadInput(f"{folder} already holds results: give another --out")
    setup.allow_open_files(results.workload)
    logs.create_folder(log_folder)

    def save() -> None:
        if error := _write(file, partial(report.save_json, results)):
            say(f"  {error}. It will be tried again, and printed at the end if it still fails.")

    describe_error = partial(logs.describe_error, logs=log_folder)
    experiment = Experiment(
        results, host, prompts, args.start_timeout, not args.no_answers, save, say, describe_error
    )

    async def until_stopped() -> None:
        # These handlers run between awaits, so no signal can break into a clean-up.
        (task,) = asyncio.all_tasks()
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with open_session(args.timeout, api_key) as session:
            with host.under_our_control() if isinstance(host, SystemdUnit) else nullcontext():
                await experiment.run(session)

    results.stopped = "it was killed, or is still running"
    stop: BaseException | None = None
    try:
        asyncio.run(until_stopped())
    except asyncio.CancelledError:
        stop = KeyboardInterrupt("it was interrupted")
        say("Interrupted.")
    except (BadInput, Failed, OSError) as error:
        stop = error
    if stop and not results.runs:
        raise stop
    results.stopped = str(stop) if stop else None
    return stop
