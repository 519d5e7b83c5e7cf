"""Checks the variables that a server would start with."""

import os

from ...engines.sglang.modes import NAME
from ...serving.scope import UNKNOWN, Launch, is_ours
from ...settings import FIELDS, BadSettings, Settings, load_settings
from .findings import Findings
from .foresight import Foresight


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
