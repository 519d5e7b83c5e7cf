"""`wavefill check`, from files and arguments. It takes no memory on the GPU."""

import argparse
import re
import shlex
from dataclasses import replace
from importlib import metadata

from ...engines.sglang.modes import (
    IDLE,
    NAME,
    TESTED_RELEASES,
    flag_obstacle,
    flagged_fields,
    require_served_mode,
)
from ...errors import BadInput, Failed, Unsupported
from ...planner.devices import GPUS, Gpu
from ...serving.arguments import (
    FLAG,
    FLAGS_VARIABLE,
    launch_end,
    unreadable_arguments,
)
from ...serving.checkpoint import read_checkpoint
from ...serving.engine import installed_release
from ...serving.launch import read_launch
from ...serving.scope import UNKNOWN, Launch
from ...serving.secrets import redacted
from ...serving.sglang.arguments import SWITCHES, parse_serve_arguments, wavefill_flags
from ...settings import Settings
from .findings import Findings
from .layers import foresee_layers
from .variables import check_variables

IRRELEVANT_OPTIONS = ("host", "port", "api_key", "ssl_certfile")
UNSPLIT_OPTION = re.compile(r"--[\w-]+\s")
UNREAD_OPTIONS = ("config", "json_model_override_args")


def check_offline(args: argparse.Namespace) -> None:
    launch, scope = read_launch(args.files, args.command)
    found = Findings(warnings=scope.warnings, problems=scope.mistakes)
    exported = {name: v.text for name, v in launch.variables.items() if v.exported}
    settings = check_variables(launch, found)
    _check_release(found)
    try:
        served = _check_command(launch, args.model, found)
        if served.disaggregation_mode == "prefill":
            found.facts["mode"] = f"idle: {IDLE}"
        elif settings:
            require_served_mode(served)
            if served.model_path:
                checkpoint = read_checkpoint(served.model_path, exported)
                found.facts["GPU"] = str(gpu := _gpu(args.gpu, settings))
                foresee_layers(checkpoint, served, gpu, settings, exported, found)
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


def _check_release(found: Findings) -> None:
    if not (release := installed_release("sglang")):
        found.warnings.append("SGLang is not installed beside this wavefill, so was not checked")
        return
    found.facts["engine"] = f"SGLang {release}"
    numbers = [[int(n) for n in re.findall(r"\d+", r)[:3]] for r in (release, TESTED_RELEASES[0])]
    tested = f"the tested ones are {', '.join(TESTED_RELEASES)}"
    if [0, 0, 0] < numbers[0] < numbers[1]:  # A build from source may call itself 0.0.0.
        found.problems.append(f"SGLang {release} is too old: {tested}")
    elif release not in TESTED_RELEASES:
        found.warnings.append(f"SGLang {release} is served only if it has our hooks: {tested}")
    if not metadata.entry_points(group="sglang.srt.plugins", name=NAME):
        found.problems.append("SGLang will not find the plugin: install it here with pip")


def _check_command(launch: Launch, model: str | None, found: Findings) -> argparse.Namespace:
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
    for word in unreadable_arguments(launch.words, SWITCHES):
        found.warnings.append(f"{launch.where}: the arguments from {word} are not checked")
    try:
        served = parse_serve_arguments(launch.words)
    except BadInput as error:
        hint = hint or "if the script takes arguments, give them as `-- SCRIPT ARGUMENTS`"
        in_a_file = launch.where != Launch.where
        raise BadInput(f"{error}; {hint}" if in_a_file else str(error)) from None
    served.model_path = model or served.model_path
    for name, value in vars(served).items():
        option = "--" + name.replace("_", "-")
        words = value if isinstance(value, list) else [value]
        if name not in IRRELEVANT_OPTIONS and any(UNKNOWN in str(word) for word in words):
            raise BadInput(f"only running the script would give {option}: add `-- {option} VALUE`")
        if name in UNREAD_OPTIONS and value:
            found.warnings.append(f"{option} is not read, so what it sets is left out here")
    try:
        flagged = flagged_fields(served)
    except BadInput as error:
        raise Unsupported(str(error)) from None
    if launch_end(launch.words) and not flagged:
        found.warnings.append(
            f"{launch.where} lacks `{FLAG} {NAME}`, and is checked as if it had it"
        )
        added = parse_serve_arguments(wavefill_flags(served))
        vars(served).update(dict.fromkeys(flagged_fields(added), NAME))
    if obstacle := flag_obstacle(served):
        raise Unsupported(obstacle)
    return served


def _gpu(preset: str | None, settings: Settings) -> Gpu:
    if preset:
        return replace(GPUS[preset], sms=settings.sm_count or GPUS[preset].sms)
    import torch

    if not torch.cuda.is_available():
        raise BadInput("this machine has no GPU, so give the server's as --gpu")
    from ...decode.device import describe_gpu

    return describe_gpu(torch.device("cuda", 0), settings.sm_count)
