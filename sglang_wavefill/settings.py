"""The operator's settings, read from the environment."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasGenerator, BeforeValidator, DirectoryPath, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from sglang_wavefill.ops.indexer.config import KEY_BLOCKS, WARP_COUNTS, WARP_KEYS
from sglang_wavefill.ops.sparse.config import BLOCK_HS, MAX_NSPLIT
from sglang_wavefill.planner.overrides import Overrides

from .errors import BadInput

PREFIX = "SGLANG_WAVEFILL_"
MAX_COUNT = 65_536
# Kubernetes gives every pod these for each service, and a service may be named after us.
SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)")


class BadSettings(BadInput):
    """One or more misspelt or invalid variables. `problems` has a message for each, by name."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__("; ".join(problems.values()))
        self.problems = problems


def _bare(value: Any) -> Any:
    """Strip the quotes, spaces and carriage returns that env files leave on a value."""
    return value.strip().strip("\"'").strip() if isinstance(value, str) else value


def _word(default: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: _bare(str(value)).lower() or default)


def _unless_auto(value: Any) -> Any:
    return None if value is None or _bare(str(value)).lower() in ("", "auto") else _bare(value)


def _variable(field: str) -> str:
    return PREFIX + field.upper()


def _one_of(allowed: Sequence[int]) -> BeforeValidator:
    def parse(value: Any) -> int | None:
        if (value := _unless_auto(value)) is not None and str(value) not in map(str, allowed):
            raise ValueError(f"should be auto or one of {', '.join(map(str, allowed))}")
        return value and int(value)

    return BeforeValidator(parse)


Auto = BeforeValidator(_unless_auto)
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Splits = Annotated[int, Field(ge=1, le=MAX_NSPLIT)]


class Settings(BaseSettings):
    """The values of the `SGLANG_WAVEFILL_` variables. `None` stands for `auto`."""

    model_config = SettingsConfigDict(
        frozen=True, extra="ignore", alias_generator=AliasGenerator(validation_alias=_variable)
    )

    target_ctas: Annotated[Count | None, Auto] = None
    nsplit: Annotated[Splits | None, Auto] = None
    block_h: Annotated[int | None, _one_of(BLOCK_HS)] = None
    indexer_block: Annotated[int | None, _one_of(KEY_BLOCKS)] = None
    indexer_warps: Annotated[int | None, _one_of(WARP_COUNTS)] = None
    route: Annotated[Literal["auto", "ours"], _word("auto")] = "auto"
    sm_count: Annotated[Count | None, Auto] = None
    tuned_dir: Annotated[DirectoryPath | None, Auto] = None
    race: Annotated[bool, _word(True)] = True
    cache_dir: Annotated[Path | None, Auto] = None
    fused_block: Annotated[bool | None, Auto] = None
    share_prefixes: Annotated[bool, _word(True)] = True
    strict: Annotated[bool, _word(False)] = False

    @property
    def overrides(self) -> Overrides:
        return Overrides(
            self.nsplit, self.target_ctas, self.block_h, force_ours=self.route == "ours",
            key_block=self.indexer_block, indexer_warps=self.indexer_warps,
            share_prefixes=self.share_prefixes,
        )  # fmt: skip


FIELDS = {_variable(field): field for field in Settings.model_fields}
"""The field that each variable sets."""


def load_settings(variables: Mapping[str, str] | None = None) -> Settings:
    """Read the settings from the environment, with `variables` taking precedence.

    Raises `BadSettings` for misspelt or invalid ones.
    """
    return settings_in({**os.environ, **(variables or {})})


def settings_in(variables: Mapping[str, str]) -> Settings:
    """Read the settings from `variables` alone, as a server with that environment would."""
    environment = {name.upper(): value for name, value in variables.items()}
    problems = {name: why for name in environment if (why := _misspelling(name, environment))}
    try:
        # An empty value is the default, so it hides this process's own variable.
        given: dict[str, Any] = {name: environment.get(name, "") for name in FIELDS}
        settings = Settings(**given)
    except ValidationError as error:
        for failure in error.errors():
            name, advice = str(failure["loc"][0]), failure["msg"].removeprefix("Value error, ")
            problems[name] = f"{name}={environment[name]!r}: {advice}"
    else:
        warps = f"{PREFIX}INDEXER_WARPS"
        if problem := unfit_indexer_overrides(settings.overrides, f"{PREFIX}INDEXER_BLOCK", warps):
            problems[warps] = problem
    if problems:
        raise BadSettings(problems)
    return settings


def unfit_indexer_overrides(overrides: Overrides, block_name: str, warps_name: str) -> str | None:
    """Return why the indexer's two overrides conflict, under the given names, or `None`."""
    block, warps = overrides.key_block, overrides.indexer_warps
    if not (block and warps) or warps * WARP_KEYS <= block:
        return None
    return (
        f"{warps_name}={warps} cannot go with {block_name}={block}: "
        f"each warp takes at least {WARP_KEYS} keys of a block"
    )


def _misspelling(name: str, environment: Mapping[str, str]) -> str | None:
    if name in FIELDS or SERVICE_LINK.fullmatch(name):
        return None
    # With vLLM's prefix or none, it may be a script's own variable, which sets the real one.
    meant = re.sub("^(VLLM_|SGL_)?WAVEFILL_", PREFIX, name)
    if meant in FIELDS:
        return None if meant in environment else f"{name} is not a setting; did you mean {meant}?"
    # The close match also catches a slip in the prefix, such as SGLANG_WAVEFIL_STRICT.
    if close := difflib.get_close_matches(name, FIELDS, n=1, cutoff=0.9):
        return f"{name} is not a setting; did you mean {close[0]}?"
    if name.startswith(PREFIX):
        return f"{name} is not a setting; the settings are {', '.join(FIELDS)}"
    return None
