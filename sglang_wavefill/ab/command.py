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
from sglang_wavefill.printing import format_table, say

from . import logs, report, setup, wording
from .experiment import Experiment
from .report import draw
from .results import Results
from .summary import Summary, answer_failures, speed_failures, summarise
from .systemd import SystemdUnit

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Writer = Callable[[Path], None]


def run_ab(args: argparse.Namespace) -> None:
    stop = None
    if args.load:
        if args.command or args.unit or args.url:
            raise BadInput("--load shows saved results, and takes no servers")
        file = args.load / report.JSON_NAME if args.load.is_dir() else args.load
        results, folder = read_record(file, Results, "the results of `wavefill ab`"), args.out
    else:
        results = setup.empty_results(args)
        folder = args.out or Path(f"wavefill-ab-{datetime.now():%Y%m%d-%H%M%S}")
        stop = _conduct(args, results, folder)

    summary = summarise(results)
    # Each output is tried whatever became of the others, so that a full disk loses no result.
    errors = {path: _write(path, write) for path, write in _files(args, results, summary, folder)}
    lost = "; ".join(filter(None, errors.values()))
    text = "" if args.json else _as_text(results, summary)
    if args.json or (folder and errors.get(folder / report.JSON_NAME)):
        text += report.as_json(results)
    if folder and not errors[folder / report.HTML_NAME]:
        say(f"The report is {folder / report.HTML_NAME}")
    stop = stop or _failure(args, results, summary)
    try:
        print(text, end="", flush=True)
    finally:  # Even if the reader has closed the pipe.
        if stop and lost:
            say(f"wavefill: {lost}")
        if stop or lost:
            raise stop or OSError(lost)


def _files(
    args: argparse.Namespace, results: Results, summary: Summary, folder: Path | None
) -> Iterator[tuple[Path, Writer]]:
    if folder:
        if not args.load:
            yield folder / report.JSON_NAME, partial(report.save_json, results)
        yield folder / report.HTML_NAME, partial(report.save_html, results, summary)
    if args.chart:
        yield args.chart, partial(draw(results, summary).savefig, dpi=110)


def _write(path: Path, write: Writer) -> str | None:
    """Gives the error, if there is one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    except OSError as error:
        return f"cannot write {path}: {error.strerror}"
    return None


def _failure(args: argparse.Namespace, results: Results, summary: Summary) -> Failed | None:
    """Only this command's --no-answers excuses untested answers, also in saved results."""
    failures = [*answer_failures(summary, must_agree=bool(args.gate) and not args.no_answers)]
    if args.gate:
        failures += speed_failures(results, summary, args.gate)
    prefix = "the gate failed: " if args.gate else ""
    return Failed(prefix + "; ".join(failures)) if failures else None


def _conduct(args: argparse.Namespace, results: Results, folder: Path) -> BaseException | None:
    """Gives what ended it early, if it has results to show first. Its servers are gone by then."""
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

    describe = partial(logs.describe, logs=log_folder)
    experiment = Experiment(
        results, host, prompts, args.start_timeout, not args.no_answers, save, say, describe
    )

    async def until_stopped() -> None:
        # These handlers run between awaits, so no signal can break into a clean-up.
        (task,) = asyncio.all_tasks()
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with open_session(args.timeout, api_key) as session:
            with host.borrowed() if isinstance(host, SystemdUnit) else nullcontext():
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


def _as_text(results: Results, summary: Summary) -> str:
    lines = [wording.machine(results), wording.setting(results)]
    if rows := wording.cells(summary):
        lines += [format_table(rows), wording.INTERVALS]
    lines += [f"Note: {alarm}" for alarm in wording.alarms(summary)]
    for arm in summary.arms[1:]:
        lines += [wording.answers_verdict(arm), wording.speed_verdict(arm, summary.arms[0])]
    return "\n".join(lines) + "\n"
