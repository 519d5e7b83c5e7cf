"""`wavefill check`: predicts what a server would run, and says so only where it need not guess.

It takes no memory on the GPU. Code that it calls raises `Failed` or `Unsupported` for "fails",
and `CannotTell` or any other `BadInput` for "cannot tell".
"""

import argparse
import os
import re
from collections import UserDict
from dataclasses import replace
from importlib import metadata

from sglang_wavefill.engines.common.args import NAME, installed_release
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.predict import Predictor, ServerConfig
from sglang_wavefill.engines.registry import Engine, engine_of, starts_an_engine
from sglang_wavefill.errors import BadInput, CannotTell, Failed, Unsupported
from sglang_wavefill.models.checkpoint import read_checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.planner.devices import GPUS, Gpu
from sglang_wavefill.printing import say
from sglang_wavefill.settings import FIELDS, PREFIX, BadSettings, Settings, settings_in

from .arguments import OUR_FLAG, read_arguments, require_no_near_miss
from .command import read_launch
from .installation import why_another_environment
from .launch import Launch, known, unknown

EXACT_WAY = (
    'For an exact answer, have the script call `wavefill check --at-start -- "${command[@]}"` '
    "before its `exec`, or give the plain serve command after `--`"
)
ITS_OWN_CHECK = "Mend that, run the `wavefill` of the server's own environment, or use --what-if"
FOLDER_VARIABLES = f"{PREFIX}TUNED_DIR", f"{PREFIX}CACHE_DIR", "HF_HOME", "HF_HUB_CACHE"


class _Environment(UserDict[str, str]):
    """The server's variables. Only reading an unknown one raises `CannotTell`."""

    def __getitem__(self, name: str) -> str:
        return known(self.data[name], f"${name}")


def check_offline(args: argparse.Namespace) -> None:
    """Print the report for the command's options, and raise unless the check passes."""
    # A start is stopped only where the server would stop too, and not where it would run stock.
    report, doubt, stops = CheckReport(), None, False
    try:
        _check(args, report)
    except Failed as error:
        report.problems.append(str(error))
        stops = True
    except Unsupported as error:
        report.layers = []  # Every layer is stock, for the one reason below.
        stops = bool((report.settings or {}).get("strict"))
        outcome = "stop" if stops else "keep stock attention"
        report.problems.append(f"the server would {outcome}: {error}")
    except (BadInput, OSError) as error:
        doubt = str(error)
    except Exception as error:
        if not args.at_start:
            raise
        doubt = f"the check itself broke: {error!r}"  # That must not keep a server down.

    report.verdict = "fails" if report.problems else "cannot tell" if doubt else "passes"
    stops |= bool(report.problems) and report.settings is None  # A setting is bad.
    report.problems += [doubt] if doubt else []
    print(report.model_dump_json(indent=2) if args.json else report.as_text())
    message = "\nwavefill: ".join(report.problems)
    if args.at_start and not (stops and report.flagged):
        if message:
            say(f"wavefill: {message}\nwavefill: this does not stop the start")
    elif message:
        raise Failed(message) if report.verdict == "fails" else CannotTell(message)


def _check(args: argparse.Namespace, report: CheckReport) -> None:
    try:
        launch = read_launch(args.files, args.command)
    except CannotTell as error:
        raise CannotTell(f"{error}. {EXACT_WAY}") from None
    engine = engine_of(launch.words, args.engine)
    report.engine, predictor = engine.name, engine.predictor
    # A plain command, like --what-if, asks what would happen if it ran in this environment.
    is_real = args.at_start or (launch.from_file and not args.what_if)
    elsewhere = why_another_environment(launch, searches_path=is_real)
    server_args, engine_config, doubt = read_arguments(engine, launch, args, report, not elsewhere)
    try:
        report.flagged = predictor.is_flagged(server_args)
    except Unsupported as error:  # Our name is the value of the wrong option.
        report.flagged = True
        raise Failed(f"the server would stop: {error}") from None
    if args.expect_stock or (args.at_start and not report.flagged):
        return _require_stock(launch, report)

    environment = _environment_of(launch)
    settings = _check_settings(launch, environment, report)
    _check_plugin(engine, launch, environment, report)
    # Away from any engine, the operator can only be asking about another machine.
    starts_here = is_real and installed_release(engine.name)
    if obstacle := elsewhere or launch.missing:
        if starts_here:
            doubt = f"{launch.where}: {obstacle}. {ITS_OWN_CHECK}"
        else:
            report.warnings.append(f"{launch.where} is taken to start, though {obstacle}")
    if launch.doubt and is_real:
        doubt = f"{launch.doubt}. --what-if checks the rest"
    if not elsewhere:
        _check_release(engine, launch, report)
    if not report.flagged:
        require_no_near_miss(server_args)
    if not report.flagged and starts_an_engine(launch.words):
        lacks = f"{launch.where} lacks `{OUR_FLAG}`"
        if launch.from_file and not args.what_if:
            raise Failed(f"{lacks}, so the server is stock. --what-if checks it as if it had it")
        report.warnings.append(f"{lacks}, and is checked as if it had it")
        predictor.add_flag(server_args)
    predictor.require_flag_to_arrive(server_args)
    if doubt:
        raise CannotTell(doubt)
    if idle := predictor.why_idle(server_args):
        report.facts["mode"] = f"idle: {idle}"
    elif settings:
        predictor.require_mode(server_args, environment)
        server_args.model_path = args.model or _model_of(launch, server_args.model_path)
        if not server_args.model_path:
            report.warnings.append("no layer was checked: give the serve command, or --model")
            return
        checkpoint = read_checkpoint(
            server_args.model_path, environment, engine_config, server_args.revision
        )
        # No engine knows our presets' short names, so there the command means a folder.
        is_short_name = checkpoint.is_preset and "/" not in server_args.model_path
        if is_short_name and starts_here and not args.model:
            raise CannotTell(f"{launch.where}: its model, {server_args.model_path}, was not found")
        report.facts["GPU"] = str(gpu := _gpu(args.gpu, settings))
        _predict(
            predictor, ServerConfig(checkpoint, server_args, environment, gpu, settings), report
        )


def _require_stock(launch: Launch, report: CheckReport) -> None:
    if not starts_an_engine(launch.words):
        raise CannotTell("there is no serve command: give one, or its script or unit")
    if report.flagged:
        raise Failed(f"{launch.where} still selects {NAME}")
    report.facts["mode"] = f"stock: the command does not select {NAME}"


def _environment_of(launch: Launch) -> _Environment:
    """Return the server's variables, with the folders that they name as we can reach them."""
    environment = _Environment(launch.exported)
    if launch.mounts is not None or launch.folder != os.getcwd():
        for name in launch.variables.keys() & FOLDER_VARIABLES:
            folder, where = launch.variables[name]
            if folder.lower() not in ("", "auto") and not folder.startswith("~"):
                # An image's own caches are taken to be empty, but its tables could be any.
                elsewhere = unknown(where) if name == FOLDER_VARIABLES[0] else ""
                environment[name] = launch.path_here(folder) or elsewhere
    return environment


def _check_settings(
    launch: Launch, environment: _Environment, report: CheckReport
) -> Settings | None:
    """Return the server's settings, or `None` if one is bad."""
    for name, (_, where) in launch.lost.items():
        report.problems.append(
            f"{where}: {name} does not reach the server. Export it, and pass it to any container"
        )
    given = {name: environment[name] for name in environment if name.upper() in FIELDS}
    try:
        settings = settings_in(environment.data)
    except BadSettings as error:
        places = {name.upper(): variable.where for name, variable in launch.variables.items()}
        report.problems += [f"{places[name]}: {each}" for name, each in error.problems.items()]
        return None
    report.settings = settings.model_dump(mode="json")
    report.facts["settings"] = " ".join(map("=".join, given.items())) or "the defaults"
    if not settings.strict:
        report.warnings.append("without SGLANG_WAVEFILL_STRICT=1, a fallback to stock only warns")
    return settings


def _check_plugin(
    engine: Engine, launch: Launch, environment: _Environment, report: CheckReport
) -> None:
    """Check that the server's variables let the engine load our plugin."""
    name = engine.predictor.plugins_variable
    if name in environment and not engine.predictor.loads_plugin(environment[name]):
        where = launch.variables[name].where
        report.problems.append(f"{where}: {name} must list {NAME}, or it is not loaded")


def _check_release(engine: Engine, launch: Launch, report: CheckReport) -> None:
    """Check that the installed engine is a supported release, and that it will find our plugin."""
    predictor, title, releases = engine.predictor, engine.title, engine.predictor.tested_releases
    if launch.mounts is not None:
        report.warnings.append(f"the container's image is not opened. It must have {NAME} in it")
        return
    if not (release := installed_release(engine.name)):
        report.warnings.append(f"{title} is not installed beside this wavefill, so was not checked")
        return
    report.facts["engine"] = f"{title} {release}"
    numbers = [[int(n) for n in re.findall(r"\d+", r)[:3]] for r in (release, releases[0])]
    tested = f"the tested ones are {', '.join(releases)}"
    # A build from source calls itself 0.0.0, or takes the number of any earlier tag.
    if [0, 0, 0] < numbers[0] < numbers[1] and ".dev" not in release:
        report.problems.append(f"{title} {release} is too old: {tested}")
    elif release not in releases:
        report.warnings.append(f"{title} {release} is served only if it has our hooks: {tested}")
    if not metadata.entry_points(group=predictor.plugin_group, name=NAME):
        report.problems.append(f"{title} will not find the plugin: install it here with pip")


def _model_of(launch: Launch, name: str | None) -> str | None:
    """Return the command's model as we can reach it, though the server starts somewhere else."""
    if not name and starts_an_engine(launch.words):
        raise CannotTell(f"{launch.where} names no model: give it as --model")
    if name and "://" in name:  # It is not shown, since it may hold a key.
        raise CannotTell(f"{launch.where} names its model by a URL: give a folder as --model")
    if not name or (launch.mounts is None and launch.folder == os.getcwd()):
        return name
    if (path := launch.path_here(name)) and os.path.exists(path):
        return path
    if os.path.exists(name):
        raise CannotTell(f"{launch.where} would not find {name} where we do: give it as --model")
    return name


def _gpu(preset: str | None, settings: Settings) -> Gpu:
    """Return the preset's GPU, or else this machine's, if it has only one kind."""
    if preset:
        return replace(GPUS[preset], sms=settings.sm_count or GPUS[preset].sms)
    import torch

    if not torch.cuda.is_available():
        raise BadInput("this machine has no GPU, so give the server's as --gpu")
    if len(names := {*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))}) > 1:
        raise CannotTell(
            f"this machine's GPUs differ ({', '.join(sorted(names))}), so give the server's as "
            "--gpu, or show only it with CUDA_VISIBLE_DEVICES"
        )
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
        checkpoint.require_known()
