"""Parses a launch's arguments for `wavefill check`, and refuses those that it cannot be sure of."""

import argparse
import difflib
import re
import shlex
from itertools import pairwise

from sglang_wavefill.engines.common.args import FLAG, NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.registry import Engine, launch_end
from sglang_wavefill.errors import CannotTell, Failed

from .launch import MAX_WORDS, UNKNOWN_TEXT, Launch, known
from .secrets import redacted

OUR_FLAG = f"{FLAG} {NAME}"
# Their values have no bearing on attention, so they may be unknown.
IRRELEVANT = re.compile(r"--(host|port|api.key|served.model.name|ssl.(cert|key)file)(=.*)?", re.S)
UNSPLIT_OPTION = re.compile(r"--?[a-z][\w.-]*\s")
SHELL_OPERATOR = re.compile(r"[\d&]?>.*|<|;|\|\|?|&&?|\s+", re.S)


def parse_arguments(engine: Engine, launch: Launch, report: CheckReport) -> argparse.Namespace:
    """Return the engine's arguments, and show them in `report`."""
    words, where = launch.words[launch_end(launch.words) or 0 :], launch.where
    if len(words) > MAX_WORDS:
        raise CannotTell(f"{where} has more than {MAX_WORDS} arguments")
    shown = redacted([UNKNOWN_TEXT.sub("?", word) for word in words])
    if len(words) < len(launch.words):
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
    server_args = engine.command.parse(launch.words)
    for name in engine.command.unread_options:
        if getattr(server_args, name):
            raise CannotTell(
                f"--{name.replace('_', '-')} is not read. Check the command without it, giving "
                "what it sets as plain arguments or as another --model"
            )
    return server_args


def require_no_near_miss(server_args: argparse.Namespace) -> None:
    """Raise `Failed` if a backend's name is a slip for ours."""
    for option, value in vars(server_args).items():
        name = str(value.get("backend") if isinstance(value, dict) else value)
        if "attention" in option and difflib.get_close_matches(NAME, [name.lower()], cutoff=0.8):
            raise Failed(f"`{name}` is not a backend: did you mean `{NAME}`?")
