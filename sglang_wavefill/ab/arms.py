"""The arms of an A/B: the server configurations that it compares."""

import re
import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal

from pydantic import BaseModel, Field

from sglang_wavefill.deploy.secrets import HIDDEN, redacted, redacted_value
from sglang_wavefill.engines.common.args import FLAG, FLAGS_VARIABLE
from sglang_wavefill.engines.common.http import ServerInfo
from sglang_wavefill.errors import BadInput, Failed
from sglang_wavefill.settings import FIELDS, PREFIX, load_settings

MAX_ARMS = 8
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*=(.*)", re.ASCII)


class Arm(BaseModel, frozen=True):
    """One configuration of the server: a backend, and the variables that it is started with."""

    name: str
    backend: Literal["stock", "wavefill"]
    variables: dict[str, str] = {}
    """The variables as they are saved and shown, with any possible secret hidden."""
    environment: dict[str, str] = Field({}, exclude=True, repr=False)
    """The variables as the server gets them. These are never saved."""

    @property
    def flags(self) -> list[str]:
        """Further arguments for its server, split as a script would split them."""
        return self.environment.get(FLAGS_VARIABLE, "").split()

    def is_same_as(self, other: "Arm") -> bool:
        """Return whether two arms have the same configuration, or the same name."""
        alike = (self.backend, self.variables) == (other.backend, other.variables)
        return alike or self.name == other.name

    def check_server(self, info: ServerInfo, decoded: bool) -> None:
        """Raise `Failed` unless every rank runs this arm's backend, with its settings.

        If the server has `decoded`, every rank must also have made a plan.
        """
        if self.backend == "stock":
            if info.ranks:
                raise Failed("it should be stock, but the server was started with wavefill")
            return
        if problem := info.problem:
            raise Failed(f"the server is not using wavefill: {problem}")
        expected = load_settings(self.environment).model_dump(mode="json")
        for rank in info.ranks:
            if decoded and not rank.plans:
                raise Failed(f"rank {rank.rank} has wavefill, but has not decoded with it")
            for field in filter(None, map(FIELDS.get, self.variables)):
                if (found := rank.settings.get(field)) != expected[field]:
                    raise Failed(
                        f"rank {rank.rank} has {field.upper()}={'auto' if found is None else found}"
                        ", so the variable was overridden or did not reach the server"
                    )


def parse_arm(text: str, number: int = 1) -> Arm:
    """Parse `stock` or `wavefill`, then any variables. Ours may leave out their prefix.

    Hidden values carry the arm's `number`, so that arms which differ only in them stay apart.

    >>> parse_arm("target_ctas=256").variables
    {'SGLANG_WAVEFILL_TARGET_CTAS': '256'}
    >>> parse_arm("stock WAVEFILL_FLAGS=--attention-backend=TRITON_ATTN").name
    'stock TRITON_ATTN'
    >>> parse_arm("HF_TOKEN=abc", 2).name
    'HF_TOKEN=REDACTED-2'
    """
    quoted = f"arm {number}, {' '.join(redacted(text.split()))!r}"
    try:
        words = shlex.split(re.sub(r"\s*=\s*", "=", re.sub(r",\s*(?=\w+\s*=)", " ", text)))
    except ValueError as error:
        raise BadInput(f"{quoted}: {error}") from None
    stock = bool(words) and words[0].lower() == "stock"
    variables, environment, shown = {}, {}, ["stock"] * stock
    for word in words[bool(words) and words[0].lower() in ("stock", "wavefill") :]:
        if not (match := _ASSIGNMENT.fullmatch(word)):
            raise BadInput(f"{quoted}: a word is not `stock`, `wavefill` or NAME=value")
        name = _variable_name(match[1])
        if stock and name in FIELDS:
            raise BadInput(f"{quoted}: a stock server does not read {name}")
        environment[name] = match[2]
        value = redacted_value(name, match[2]).replace(HIDDEN, f"{HIDDEN}-{number}")
        variables[name] = value
        named = name == FLAGS_VARIABLE and stock and re.fullmatch(rf"{FLAG}[= ](\w+)", value)
        shown.append(named[1] if named else f"{name.removeprefix(PREFIX)}={value}")
    if not stock:
        load_settings(environment)
    backend: Literal["stock", "wavefill"] = "stock" if stock else "wavefill"
    name = " ".join(shown) or backend
    return Arm(name=name, backend=backend, variables=variables, environment=environment)


def choose_arms(baseline: str, others: Sequence[str], control: bool) -> list[Arm]:
    """Parse all of the arms: the baseline, the others, and the baseline again as a `control`."""
    texts = baseline, *(others or ["wavefill"] * (not control))
    arms = [parse_arm(text, number) for number, text in enumerate(texts, 1)]
    if not control and all(arm.backend == "stock" for arm in arms):
        raise BadInput("every arm is stock. For an A/A control, give --control")
    for index, arm in enumerate(arms):
        if any(map(arm.is_same_as, arms[:index])):
            raise BadInput(f"two arms are both `{arm.name}`. --control adds the baseline again")
    if control:
        arms.append(arms[0].model_copy(update={"name": f"{arms[0].name} again"}))
    if len(arms) > MAX_ARMS:
        raise BadInput(f"{len(arms)} arms is past the limit of {MAX_ARMS}")
    return arms


def _variable_name(typed: str) -> str:
    """Return a variable's full name, with our prefix if it is close to one of our settings.

    That catches `TARGET_CTA=256`, which as another program's variable would change nothing.
    """
    upper, short_names = typed.upper(), [name.removeprefix(PREFIX) for name in FIELDS]
    if upper in (*FIELDS, FLAGS_VARIABLE):
        return upper
    return PREFIX + upper if get_close_matches(upper, short_names, cutoff=0.85) else typed
