"""`wavefill check`, from files and arguments. It takes no memory on the GPU."""

import argparse
import os
import re
import shlex
from dataclasses import replace
from importlib import metadata

from sglang_wavefill.deploy.shell.scope import Launch, is_ours
from sglang_wavefill.engines.common.args import (
    ENGINES,
    FLAG,
    FLAGS_VARIABLE,
    UNKNOWN,
    installed_release,
    launch_end,
    unreadable_arguments,
)
from sglang_wavefill.engines.common.predict import Findings, Foresight, Prospect
from sglang_wavefill.engines.registry import SERVED, engine_of
from sglang_wavefill.engines.sglang.predict import SglangForesight
from sglang_wavefill.engines.sglang.support import NAME
from sglang_wavefill.engines.vllm.predict import VllmForesight
from sglang_wavefill.errors import BadInput, Failed, Unsupported
from sglang_wavefill.models.checkpoint import read_checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.planner.devices import GPUS, Gpu
from sglang_wavefill.settings import FIELDS, BadSettings, Settings, load_settings

from .command import read_launch
from .secrets import redacted

FORESIGHT: dict[str, Foresight] = {"sglang": SglangForesight(), "vllm": VllmForesight()}
IRRELEVANT_OPTIONS = ("host", "port", "api_key", "ssl_certfile")
UNSPLIT_OPTION = re.compile(r"--?[a-z][\w.-]*\s")


def check_offline(args: argparse.Namespace) -> None:
    launch, scope = read_launch(args.files, args.command)
    engine = engine_of(launch.words, args.engine)
    found = Findings(engine=engine, warnings=scope.warnings, problems=scope.mistakes)
    foresight, exported = FORESIGHT[engine], launch.exported
    settings = check_variables(launch, foresight, found)
    _check_release(engine, found)
    try:
        served = _check_command(engine, launch, args.model, found)
        if idle := foresight.why_idle(served):
            found.facts["mode"] = f"idle: {idle}"
        elif settings:
            foresight.require_mode(served, exported)
            if served.model_path:
                checkpoint = read_checkpoint(served.model_path, exported)
                found.facts["GPU"] = str(gpu := _gpu(args.gpu, settings))
                _foresee(foresight, Prospect(checkpoint, served, exported, gpu, settings), found)
            elif scope.programs:
                found.problems.append(
                    f"no serve command with a model was found in {scope.programs[0]}. Give the "
                    "script that has it, or its arguments after `--`"
                )
            else:
                found.warnings.append("no layer was checked: give the serve command, or --model")
    except Unsupported as error:
        outcome = "stop" if settings and settings.strict else "keep stock attention"
        found.problems.append(f"the server would {outcome}: {error}")

    found.ok = not found.problems
    print(found.model_dump_json(indent=2) if args.json else found.as_text())
    if found.problems:
        raise Failed("\nwavefill: ".join(found.problems))


def _foresee(foresight: Foresight, prospect: Prospect, found: Findings) -> None:
    checkpoint = prospect.checkpoint
    weights = f"; weights in {checkpoint.quantisation}" if checkpoint.quantisation else ""
    found.facts["model"] = checkpoint.name + weights
    if isinstance(checkpoint.model, DenseModel):
        foresight.dense(checkpoint.model, prospect, found)
    else:
        foresight.sparse(checkpoint.model, prospect, found)


def _check_release(engine: str, found: Findings) -> None:
    title, releases = ENGINES[engine], FORESIGHT[engine].tested_releases
    if not (release := installed_release(engine)):
        found.warnings.append(f"{title} is not installed beside this wavefill, so was not checked")
        return
    found.facts["engine"] = f"{title} {release}"
    numbers = [[int(n) for n in re.findall(r"\d+", r)[:3]] for r in (release, releases[0])]
    tested = f"the tested ones are {', '.join(releases)}"
    if [0, 0, 0] < numbers[0] < numbers[1]:  # A build from source may call itself 0.0.0.
        found.problems.append(f"{title} {release} is too old: {tested}")
    elif release not in releases:
        found.warnings.append(f"{title} {release} is served only if it has our hooks: {tested}")
    if not metadata.entry_points(group=FORESIGHT[engine].plugin_group, name=NAME):
        found.problems.append(f"{title} will not find the plugin: install it here with pip")


def _check_command(
    engine: str, launch: Launch, model: str | None, found: Findings
) -> argparse.Namespace:
    foresight = FORESIGHT[engine]
    unset = [f"${name}" for name in dict.fromkeys(launch.unset) if name != FLAGS_VARIABLE]
    hint = f"{launch.where} uses {', '.join(unset)}, which nothing here sets" if unset else ""
    found.warnings += [hint] * bool(hint)
    if doubtful := ", ".join(f"${name}" for name in dict.fromkeys(launch.doubtful)):
        found.warnings.append(
            f"{launch.where} uses {doubtful} from a branch that only running it would decide. "
            "The last value is taken"
        )
    if end := launch_end(launch.words):
        arguments = redacted([word.replace(UNKNOWN, "") for word in launch.words[end:]])
        found.facts["arguments"] = shlex.join(arguments)
        for word in filter(UNSPLIT_OPTION.match, arguments):
            found.problems.append(
                f"{launch.where} gives `{word}` as one word. "
                "Use the variable with no quotes and, in a unit, no braces"
            )
    for word in unreadable_arguments(launch.words, foresight.switches):
        found.warnings.append(f"{launch.where}: the arguments from {word} are not checked")
    try:
        served = SERVED[engine].parse(launch.words)
    except BadInput as error:
        hint = hint or "if the script takes arguments, give them as `-- SCRIPT ARGUMENTS`"
        in_a_file = launch.where != Launch.where
        raise BadInput(f"{error}; {hint}" if in_a_file else str(error)) from None
    served.model_path = model or served.model_path
    for name, value in vars(served).items():
        option = foresight.model_option if name == "model_path" else "--" + name.replace("_", "-")
        if name not in IRRELEVANT_OPTIONS and _is_unknown(value):
            raise BadInput(f"only running the script would give {option}: add `-- {option} VALUE`")
        if name in foresight.unread_options and value:
            found.warnings.append(f"{option} is not read, so what it sets is left out here")
    if not foresight.is_flagged(served) and launch_end(launch.words):
        found.warnings.append(
            f"{launch.where} lacks `{FLAG} {NAME}`, and is checked as if it had it"
        )
        foresight.add_flag(served)
    foresight.require_flag_to_arrive(served)
    return served


def _is_unknown(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_is_unknown, value)) if isinstance(value, list) else UNKNOWN in str(value)


def _gpu(preset: str | None, settings: Settings) -> Gpu:
    if preset:
        return replace(GPUS[preset], sms=settings.sm_count or GPUS[preset].sms)
    import torch

    if not torch.cuda.is_available():
        raise BadInput("this machine has no GPU, so give the server's as --gpu")
    from sglang_wavefill.ops.common.device import describe_gpu

    return describe_gpu(torch.device("cuda", 0), settings.sm_count)


def check_variables(launch: Launch, foresight: Foresight, found: Findings) -> Settings | None:
    """`None` if one of them is bad."""
    usable = {}
    for name, variable in launch.variables.items():
        said = f"{variable.where}: {name}"
        if is_ours(name) and name.upper().startswith("SGLANG"):
            if not variable.exported:
                found.problems.append(f"{said} is not exported, so the server would not see it")
            if variable.conditional:
                found.warnings.append(f"{said} is set under a condition, which is taken to hold")
            if UNKNOWN in variable.text:
                found.warnings.append(
                    f"{said} is not checked: only running it would give its value"
                )
                continue
        if variable.exported and UNKNOWN not in variable.text:
            usable[name] = variable.text

    if (name := foresight.plugins_variable) in usable and not foresight.loads_plugin(usable[name]):
        where = launch.variables[name].where
        found.problems.append(f"{where}: {name} must list {NAME}, or it is not loaded")
    try:
        # An empty value is the default, so it hides a variable of ours that the script unsets.
        settings = load_settings(dict.fromkeys(os.environ.keys() & FIELDS, "") | usable)
    except BadSettings as error:
        places = {name.upper(): variable.where for name, variable in launch.variables.items()}
        for name, problem in error.problems.items():
            found.problems.append(f"{places.get(name, 'the environment')}: {problem}")
        return None
    found.settings = settings.model_dump(mode="json")
    given = [f"{name}={value}" for name, value in usable.items() if name.upper() in FIELDS]
    found.facts["settings"] = " ".join(given) or "the defaults"
    if not settings.strict:
        found.warnings.append("without SGLANG_WAVEFILL_STRICT=1, a fallback to stock only warns")
    return settings
