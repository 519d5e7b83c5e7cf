"""`wavefill ab`, from its options to its exit status."""

import argparse
import asyncio
import signal
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

from ...bench.ab import report, wording
from ...bench.ab.chart import draw
from ...bench.ab.experiment import Experiment
from ...bench.ab.results import Results
from ...bench.ab.summary import Summary, answer_failures, speed_failures, summarise
from ...bench.ab.unit import SystemdUnit
from ...errors import BadInput, Failed
from ...json_files import read_record
from ...serving.client import open_session
from ..options import require_outputs
from ..table import format_table, say
from . import setup

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_ab(args: argparse.Namespace) -> None:
    require_outputs(args.chart)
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
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / report.HTML_NAME).write_text(report.as_html(results, summary), encoding="utf-8")
        say(f"The report is {folder / report.HTML_NAME}")
    if args.chart:
        draw(results, summary).savefig(args.chart, dpi=110)
    stop = stop or _failure(args, results, summary)
    try:
        print(report.as_json(results) if args.json else _as_text(results, summary), end="")
    finally:
        if stop:  # Even if the reader has closed the pipe.
            raise stop


def _failure(args: argparse.Namespace, results: Results, summary: Summary) -> Failed | None:
    """Only this command's --no-answers excuses untested answers, also in saved results."""
    failures = [*answer_failures(summary, must_agree=bool(args.gate) and not args.no_answers)]
    if args.gate:
        failures += speed_failures(results, summary, args.gate)
    prefix = "the gate failed: " if args.gate else ""
    return Failed(prefix + "; ".join(failures)) if failures else None


def _conduct(args: argparse.Namespace, results: Results, folder: Path) -> BaseException | None:
    """Gives what ended it early, if it has results to show first. Its servers are gone by then."""
    host, api_key = setup.host_of(args, results.arms, folder)
    prompts, save = setup.prompts_of(results.workload), partial(report.save_json, results, folder)
    if (folder / report.JSON_NAME).exists():
        raise BadInput(f"{folder} already holds results: give another --out")
    folder.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(
        results, host, prompts, args.start_timeout, not args.no_answers, save, say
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
    except Failed as error:
        stop = error
    if stop and not results.runs:
        raise stop
    # Only the first line: the rest quotes the server's log, which may hold its secrets.
    results.stopped = str(stop).splitlines()[0] if stop else None
    save()
    return stop


def _as_text(results: Results, summary: Summary) -> str:
    lines = [wording.machine(results), wording.setting(results)]
    if rows := wording.cells(summary):
        lines += [format_table(rows), wording.INTERVALS]
    lines += [f"Note: {alarm}" for alarm in wording.alarms(summary)]
    for arm in summary.arms[1:]:
        lines += [wording.answers_verdict(arm), wording.speed_verdict(arm, summary.arms[0])]
    return "\n".join(lines) + "\n"
