"""Parses a launch's arguments for `wavefill check`, and refuses those that it cannot be sure of.

Where the engine is installed its own parser decides. Ours reads only what bears on attention.
"""

import argparse
import difflib
import os
import re
import shlex
import textwrap
from itertools import pairwise
from typing import NamedTuple

from sglang_wavefill.engines.common.args import FLAG, NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.reader import REMOTE_CODE, Question
from sglang_wavefill.engines.registry import Engine, launch_end
from sglang_wavefill.errors import BadInput, CannotTell, Failed, Unsupported
from sglang_wavefill.models.checkpoint import EngineConfig, find_config

from .ask_engine import TIME_LIMIT_AT_START_S, TIME_LIMIT_S, NoAnswer, ask_engine, has_engine
from .launch import MAX_WORDS, UNKNOWN_TEXT, Launch, known
from .secrets import HIDDEN, redacted

OUR_FLAG = f"{FLAG} {NAME}"
# Their values have no bearing on attention, so they may be unknown.
IRRELEVANT = re.compile(r"--(host|port|api.key|served.model.name|ssl.(cert|key)file)(=.*)?", re.S)
UNSPLIT_OPTION = re.compile(r"--?[a-z][\w.-]*\s")
SHELL_OPERATOR = re.compile(r"[\d&]?>.*|<|;|\|\|?|&&?|\s+", re.S)
PYDANTIC_INPUT = re.compile(r" *\[type=\w+, input_value=.*", re.S)
BESIDE_THE_ENGINE = "Run the check in the server's own environment, where the engine reads it"
NO_MODEL, MAX_QUOTED = "no-model", 400


class Arguments(NamedTuple):
    """A launch's arguments, and its model's config if the engine has read that."""

    server_args: argparse.Namespace
    config: EngineConfig | None = None
    doubt: str | None = None
    """Why the routes cannot be told, though it is known whether the command has our flag."""


def read_arguments(
    engine: Engine, launch: Launch, options: argparse.Namespace, report: CheckReport, is_here: bool
) -> Arguments:
    """Return the engine's arguments, and show them in `report`.

    `options` are the check's own. `is_here` says that the launcher is this environment's.
    """
    _require_plain_words(launch, report)
    if (
        _needs_the_engine(engine, launch, options, report)
        and is_here
        and has_engine(engine, launch)
    ):
        return _as_the_engine_reads(engine, launch, options, report)
    server_args = engine.command.parse(launch.words)
    if server_args.config:
        raise CannotTell(f"--config is not read without the engine. {BESIDE_THE_ENGINE}")
    unread = [*_engine_only(engine, server_args), *engine.command.unknown_options(launch.words)]
    doubt = f"we do not know what {', '.join(_shortened(each) for each in unread[:5])} does here"
    return Arguments(server_args, doubt=f"{doubt}. {BESIDE_THE_ENGINE}" if unread else None)


def _needs_the_engine(
    engine: Engine, launch: Launch, options: argparse.Namespace, report: CheckReport
) -> bool:
    """Return whether the engine has anything to add, since asking it takes seconds.

    This notes our flag in `report`, in case the engine then refuses the command.
    """
    try:
        ours = engine.command.parse(launch.words)
        report.flagged = engine.predictor.is_flagged(ours)
    except (BadInput, Unsupported):  # The engine's parser has the last word.
        report.flagged = any(word.rpartition("=")[2] == NAME for word in launch.words)
        return True
    if options.expect_stock or (options.at_start and not report.flagged):
        return bool(ours.config)  # Only the flag matters, and that file may have it.
    return bool(launch.words or (options.model and find_config(options.model, os.environ)))


def _as_the_engine_reads(
    engine: Engine, launch: Launch, options: argparse.Namespace, report: CheckReport
) -> Arguments:
    defaults, words = vars(engine.command.parse([])), launch.words
    # Only values that do not matter are still unknown, and this one suits them all.
    arguments = [UNKNOWN_TEXT.sub("1", w) for w in engine.command.launcher.own_arguments(words)]
    end = launch_end(words)
    if not end and (options.model or "--config" not in arguments):  # A parser wants a model.
        arguments = ["--model", options.model or NO_MODEL, *arguments]
    model = options.model and os.path.expanduser(options.model)
    question = Question(
        arguments=arguments, by_serve=bool(end and words[end - 1] == "serve"),
        folder=launch.folder if os.path.isdir(launch.folder) else "/",
        wanted=[name for name in defaults if name != "api_key"],
        model=os.path.abspath(model) if model and os.path.exists(model) else model,
    )  # fmt: skip
    seconds = TIME_LIMIT_AT_START_S if options.at_start else TIME_LIMIT_S
    try:
        answer = ask_engine(engine, launch, question, seconds)
    except NoAnswer as error:
        said = _quoted(str(error), arguments)
        raise CannotTell(f"{engine.title} could not read the command: {said}") from None
    if answer.refusal:
        raise Failed(f"{engine.title} refuses {launch.where}: {_quoted(answer.refusal, arguments)}")

    given = {name: value for name, value in answer.arguments.items() if value is not None}
    server_args = argparse.Namespace(**defaults | given)
    if server_args.model_path == NO_MODEL:
        server_args.model_path = None
    report.facts["read by"] = f"{engine.title}'s parser" + " and config classes" * bool(
        answer.config
    )
    if answer.config:
        return Arguments(server_args, answer.config)
    # We read the config ourselves if it is a preset's, or if its class is the model's own code.
    if answer.config_error and REMOTE_CODE not in answer.config_error:
        said = _quoted(answer.config_error, arguments)
        return Arguments(server_args, doubt=f"{engine.title} could not read the model: {said}")
    unread = [name for name in _engine_only(engine, server_args) if name != "--config"]
    if unread:
        doubt = f"{unread[0]} needs a model that {engine.title} reads here, with none of its code"
        return Arguments(server_args, doubt=doubt)
    return Arguments(server_args)


def _engine_only(engine: Engine, server_args: argparse.Namespace) -> list[str]:
    """Return the options given that only the engine can read."""
    names = engine.command.engine_only_options
    given = (name for name in names if getattr(server_args, name) not in (None, {}, "{}"))
    return [f"--{name.replace('_', '-')}" for name in given]


def _quoted(message: str, arguments: list[str]) -> str:
    """Return an engine's message, without any argument that may be a secret."""
    # These two also quote what `arguments` do not show: a `--config` file, and parsed JSON.
    before, refused, words = message.partition("unrecognized arguments: ")
    message = PYDANTIC_INPUT.sub("", before + refused + " ".join(redacted(words.split())))
    for word, safe in zip(arguments, redacted(arguments), strict=True):
        if word != safe and (value := word.partition("=")[2] if word[0] == "-" else word):
            message = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", HIDDEN, message)
    return _shortened(message)


def _shortened(text: str) -> str:
    return textwrap.shorten(text, MAX_QUOTED, placeholder=" ...")


def _require_plain_words(launch: Launch, report: CheckReport) -> None:
    """Raise unless each word that matters is known, and is one that a parser could take."""
    start, where = launch_end(launch.words) or 0, launch.where
    words = launch.words[start:]
    if len(words) > MAX_WORDS:
        raise CannotTell(f"{where} has more than {MAX_WORDS} arguments")
    # Only the whole command shows which word is the model.
    shown = redacted([UNKNOWN_TEXT.sub("?", word) for word in launch.words])[start:]
    if start:
        report.facts["arguments"] = shlex.join(shown)
    for (before, word), safe in zip(pairwise(["", *words]), shown, strict=True):
        follows_option = before.startswith("-") and "=" not in before
        if not (IRRELEVANT.fullmatch(word) or (follows_option and IRRELEVANT.fullmatch(before))):
            known(word, f"an argument of {where}. Give the plain command, or use --at-start")
        if UNSPLIT_OPTION.match(word):
            advice = "Use the variable with no quotes and, in a unit, no braces"
            raise Failed(f"{where} gives `{safe}` as one word. {advice}")
        if not follows_option and (not word or SHELL_OPERATOR.fullmatch(word)):
            raise Failed(f"{where} gives `{word[:2]}` as an argument, which the engine refuses")


def require_no_near_miss(server_args: argparse.Namespace) -> None:
    """Raise `Failed` if a backend's name is a slip for ours."""
    for option, value in vars(server_args).items():
        name = str(value.get("backend") if isinstance(value, dict) else value)
        if "attention" in option and difflib.get_close_matches(NAME, [name.lower()], cutoff=0.8):
            raise Failed(f"`{name}` is not a backend: did you mean `{NAME}`?")
