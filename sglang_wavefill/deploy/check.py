"""`wavefill check`: predicts what a server would run, from its files and arguments.

It takes no memory on the GPU.
"""

import argparse
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import metadata
from itertools import pairwise

from sglang_wavefill.deploy.shell.scope import Launch, is_ours
from sglang_wavefill.engines.common.args import (
    FLAG,
    FLAGS_VARIABLE,
    NAME,
    UNKNOWN,
    installed_release,
)
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.predict import Predictor, ServerConfig
from sglang_wavefill.engines.registry import Engine, engine_of, launch_end
from sglang_wavefill.errors import BadInput, Failed, Unsupported
from sglang_wavefill.models.checkpoint import read_checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.planner.devices import GPUS, Gpu
from sglang_wavefill.settings import FIELDS, BadSettings, Settings, load_settings

from .command import read_launch
from .secrets import redacted

IRRELEVANT_OPTIONS = ("host", "port", "api_key", "ssl_certfile")
UNSPLIT_OPTION = re.compile(r"--?[a-z][\w.-]*\s")


def check_offline(args: argparse.Namespace) -> None:
    """Print the report for the command's options, and raise `Failed` if it has problems."""
    launch, scope = read_launch(args.files, args.command)
    engine = engine_of(launch.words, args.engine)
    report = CheckReport(engine=engine.name, warnings=scope.warnings, problems=scope.problems)
    predictor, exported = engine.predictor, launch.exported
    settings = _check_variables(launch, predictor, report)
    _check_release(engine, report)
    try:
        server_args = _check_command(engine, launch, args.model, report)
        if idle := predictor.why_idle(server_args):
            report.facts["mode"] = f"idle: {idle}"
        elif settings:
            predictor.require_mode(server_args, exported)
            if server_args.model_path:
                checkpoint = read_checkpoint(server_args.model_path, exported)
                report.facts["GPU"] = str(gpu := _gpu(args.gpu, settings))
                server = ServerConfig(checkpoint, server_args, exported, gpu, settings)
                _predict(predictor, server, report)
            elif scope.programs:
                report.problems.append(
                    f"no serve command with a model was found in {scope.programs[0]}. Give the "
                    "script that has it, or its arguments after `--`"
                )
            else:
                report.warnings.append("no layer was checked: give the serve command, or --model")
    except Unsupported as error:
        report.layers = []  # Every layer is stock, for the one reason below.
        outcome = "stop" if settings and settings.strict else "keep stock attention"
        report.problems.append(f"the server would {outcome}: {error}")

    report.ok = not report.problems
    print(report.model_dump_json(indent=2) if args.json else report.as_text())
    if report.problems:
        raise Failed("\nwavefill: ".join(report.problems))


def _check_variables(launch: Launch, predictor: Predictor, report: CheckReport) -> Settings | None:
    """Check the server's environment, and return its settings, or `None` if one is bad."""
    usable = {}
    for name, variable in launch.variables.items():
        subject = f"{variable.where}: {name}"
        if is_ours(name) and name.upper().startswith("SGLANG"):
            if not variable.exported:
                report.problems.append(f"{subject} is not exported, so the server would not see it")
            if variable.conditional:
                report.warnings.append(
                    f"{subject} is set under a condition, which is taken to hold"
                )
            if UNKNOWN in variable.text:
                report.warnings.append(
                    f"{subject} is not checked: only running it would give its value"
                )
                continue
        if variable.exported and UNKNOWN not in variable.text:
            usable[name] = variable.text

    if (name := predictor.plugins_variable) in usable and not predictor.loads_plugin(usable[name]):
        where = launch.variables[name].where
        report.problems.append(f"{where}: {name} must list {NAME}, or it is not loaded")
    try:
        # An empty value is the default, so it hides a variable of ours that the script unsets.
        settings = load_settings(dict.fromkeys(os.environ.keys() & FIELDS, "") | usable)
    except BadSettings as error:
        places = {name.upper(): variable.where for name, variable in launch.variables.items()}
        for name, problem in error.problems.items():
            report.problems.append(f"{places.get(name, 'the environment')}: {problem}")
        return None
    report.settings = settings.model_dump(mode="json")
    given = [f"{name}={value}" for name, value in usable.items() if name.upper() in FIELDS]
    report.facts["settings"] = " ".join(given) or "the defaults"
    if not settings.strict:
        report.warnings.append("without SGLANG_WAVEFILL_STRICT=1, a fallback to stock only warns")
    return settings


def _check_release(engine: Engine, report: CheckReport) -> None:
    """Check that the installed engine is a supported release, and that it will find our plugin."""
    title, releases = engine.title, engine.predictor.tested_releases
    if not (release := installed_release(engine.name)):
        report.warnings.append(f"{title} is not installed beside this wavefill, so was not checked")
        return
    report.facts["engine"] = f"{title} {release}"
    numbers = [[int(n) for n in re.findall(r"\d+", r)[:3]] for r in (release, releases[0])]
    tested = f"the tested ones are {', '.join(releases)}"
    if [0, 0, 0] < numbers[0] < numbers[1]:  # A build from source may call itself 0.0.0.
        report.problems.append(f"{title} {release} is too old: {tested}")
    elif release not in releases:
        report.warnings.append(f"{title} {release} is served only if it has our hooks: {tested}")
    if not metadata.entry_points(group=engine.predictor.plugin_group, name=NAME):
        report.problems.append(f"{title} will not find the plugin: install it here with pip")


def _check_command(
    engine: Engine, launch: Launch, model: str | None, report: CheckReport
) -> argparse.Namespace:
    """Check the serve command, and return its arguments as they would be with our flag."""
    command, predictor = engine.command, engine.predictor
    unset = [f"${name}" for name in dict.fromkeys(launch.unset) if name != FLAGS_VARIABLE]
    hint = f"{launch.where} uses {', '.join(unset)}, which nothing here sets" if unset else ""
    report.warnings += [hint] * bool(hint)
    if uncertain := ", ".join(f"${name}" for name in dict.fromkeys(launch.uncertain)):
        report.warnings.append(
            f"{launch.where} uses {uncertain} from a branch that only running it would decide. "
            "The last value is taken"
        )
    if end := launch_end(launch.words):
        arguments = redacted([word.replace(UNKNOWN, "") for word in launch.words[end:]])
        report.facts["arguments"] = shlex.join(arguments)
        for word in filter(UNSPLIT_OPTION.match, arguments):
            report.problems.append(
                f"{launch.where} gives `{word}` as one word. "
                "Use the variable with no quotes and, in a unit, no braces"
            )
    for word in _unreadable_arguments(launch.words, command.switches):
        report.warnings.append(f"{launch.where}: the arguments from {word} are not checked")
    try:
        server_args = command.parse(launch.words)
    except BadInput as error:
        hint = hint or "if the script takes arguments, give them as `-- SCRIPT ARGUMENTS`"
        in_a_file = launch.where != Launch.where
        raise BadInput(f"{error}; {hint}" if in_a_file else str(error)) from None
    server_args.model_path = model or server_args.model_path
    for name, value in vars(server_args).items():
        option = command.model_option if name == "model_path" else "--" + name.replace("_", "-")
        if name not in IRRELEVANT_OPTIONS and _is_unknown(value):
            raise BadInput(f"only running the script would give {option}: add `-- {option} VALUE`")
        if name in command.unread_options and value:
            report.warnings.append(f"{option} is not read, so what it sets is left out here")
    if not predictor.is_flagged(server_args) and launch_end(launch.words):
        report.warnings.append(
            f"{launch.where} lacks `{FLAG} {NAME}`, and is checked as if it had it"
        )
        predictor.add_flag(server_args)
    predictor.require_flag_to_arrive(server_args)
    return server_args


def _unreadable_arguments(words: Sequence[str], switches: Collection[str] = ()) -> list[str]:
    """Return the arguments that only running a script would give, and that are no option's value.

    >>> _unreadable_arguments(["--a", UNKNOWN + "$(a)", UNKNOWN + "$(b)"])
    ['$(b)']
    """
    return [
        word.replace(UNKNOWN, "")
        for before, word in pairwise(words[max((launch_end(words) or 0) - 1, 0) :])
        if word.startswith(UNKNOWN) and (before in switches or not re.fullmatch("-[^=]+", before))
    ]


def _is_unknown(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_is_unknown, value)) if isinstance(value, list) else UNKNOWN in str(value)


def _gpu(preset: str | None, settings: Settings) -> Gpu:
    """Return the preset's GPU, or else this machine's first."""
    if preset:
        return replace(GPUS[preset], sms=settings.sm_count or GPUS[preset].sms)
    import torch

    if not torch.cuda.is_available():
        raise BadInput("this machine has no GPU, so give the server's as --gpu")
    from sglang_wavefill.ops.common.device import describe_gpu

    return describe_gpu(torch.device("cuda", 0), settings.sm_count)


def _predict(predictor: Predictor, server: ServerConfig, report: CheckReport) -> None:
    checkpoint = server.checkpoint
    weights = f"; weights in {checkpoint.quantisation}" if checkpoint.quantisation else ""
    report.facts["model"] = checkpoint.name + weights
    if isinstance(checkpoint.model, DenseModel):
        predictor.predict_dense(checkpoint.model, server, report)
    else:
        predictor.predict_sparse(checkpoint.model, server, report)
