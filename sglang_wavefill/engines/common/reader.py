"""The subprocess in which an engine's own parser and config classes read a serve command.

Each engine's `reader` module is its main program. It takes a `Question` on its standard input,
and writes an `Answer` to its standard output.
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from pydantic import BaseModel

from sglang_wavefill.errors import BadInput, Failed
from sglang_wavefill.models.checkpoint import EngineConfig, find_config

REMOTE_CODE = "trust_remote_code"
"""Every refusal to run a model's own code has this word."""


class Question(BaseModel):
    """A serve command, for its engine to read."""

    arguments: list[str]
    by_serve: bool
    """Whether the engine's `serve` program takes them, and not one of its modules."""
    folder: str
    """Where the server starts."""
    wanted: list[str]
    """The fields of the parsed arguments to answer with."""
    model: str | None = None
    """A model to read in place of the command's."""


class Answer(BaseModel):
    """What the engine made of a command. It has a `refusal`, or else the `arguments`."""

    refusal: str | None = None
    """The words in which the engine's parser refuses the command."""
    arguments: dict[str, Any] = {}
    config: EngineConfig | None = None
    """The model's config. It is missing if the model is not here, or has a `config_error`."""
    config_error: str | None = None


Parse = Callable[[Question], argparse.Namespace]
ReadModel = Callable[[argparse.Namespace, Path], EngineConfig]


def run(parse: Parse, read_model: ReadModel) -> NoReturn:
    """Answer this process's question and exit, without waiting for the engine's threads."""
    with open(os.dup(1), "w", encoding="utf-8") as pipe:
        os.dup2(2, 1)  # The engines log to their standard output.
        question = Question.model_validate_json(sys.stdin.read())
        os.chdir(question.folder)
        pipe.write(answer(question, parse, read_model).model_dump_json())
    os._exit(0)


def answer(question: Question, parse: Parse, read_model: ReadModel) -> Answer:
    """Parse the command, then read its model if this machine has it."""
    try:
        with patch.object(argparse.ArgumentParser, "error", _refuse):
            args = parse(question)
    except Failed as error:
        return Answer(refusal=str(error))
    found = Answer(arguments={name: _plain(getattr(args, name, None)) for name in question.wanted})
    name = question.model or getattr(args, "hf_config_path", None) or args.model_path
    if name and (path := find_config(name, os.environ, args.revision)):
        try:
            # An engine trusts some models by their names, whatever it is told.
            with patch("transformers.dynamic_module_utils.get_cached_module_file", _run_no_code):
                found.config = read_model(args, path.absolute())
        except Exception as error:
            found.config_error = f"{type(error).__name__}: {error}"
    return found


def _refuse(_parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise Failed(message)


def _run_no_code(*_: object, **__: object) -> NoReturn:
    raise BadInput(f"the model needs {REMOTE_CODE}")


def _plain(value: Any) -> Any:
    """Return a parsed value as the JSON that a command would give for it."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | set):
        return [*map(_plain, value)]
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, str | int | float | None) else str(value)
