"""Applies a script's statements to its variables and its positional arguments."""

import re
from collections.abc import Sequence
from itertools import pairwise

from tree_sitter import Node

from sglang_wavefill.engines.common.args import UNKNOWN

from .expansion import Expander, text_of
from .scope import Scope, Variable, is_ours

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def assign(node: Node, scope: Scope, export: bool = False) -> None:
    """Apply `NAME=value`, `NAME+=value` or `NAME=(array)`."""
    name, right = text_of(node.children[0]), node.child_by_field_name("value")
    earlier, expander = scope.variables.get(name), Expander(scope)
    kept = earlier.value if earlier and node.children[1].type == "+=" else ""
    value: str | list[str]
    if right and right.type == "array":
        value = [*(kept if isinstance(kept, list) else ()), *expander.words(right.named_children)]
    else:
        value = (kept if isinstance(kept, str) else "") + (expander.value(right) if right else "")
    uncertain = bool(expander.uncertain or (kept and earlier and earlier.conditional))
    scope.store(name, value, node, export, uncertain)


def declare(node: Node, scope: Scope) -> list[str]:
    """Apply `export`, `declare`, `local` or `readonly`, and return the names that it declares."""
    export, names = bool(re.match(r"export\s|\w+\s+-\w*x", text_of(node))), []
    for child in node.named_children:
        if child.type == "variable_assignment":
            assign(child, scope, export)
            names.append(text_of(child.children[0]))
            continue
        word = Expander(scope).value(child)
        names.append(word.partition("=")[0])
        if match := ASSIGNMENT.fullmatch(word):
            scope.store(match[1], match[2], node, export)
        elif UNKNOWN in word:
            warn_of_unseen_variables(node, scope)
        elif is_ours(word) and re.search(rf"{re.escape(word)}\s+=", text_of(node)):
            refuse_space(word, node, scope)
        elif export and word in scope.variables:
            scope.variables[word] = scope.variables[word]._replace(exported=True)
        elif export:
            scope.exported_early.add(word)
    return names


def unset(node: Node, scope: Scope) -> None:
    """Apply `unset`. In a branch that may not run, the variables only become conditional."""
    for name in map(text_of, node.named_children):
        if scope.conditional:
            scope.mark_conditional(name)
        else:
            scope.variables.pop(name, None)


def shift(words: Sequence[str], node: Node, scope: Scope) -> None:
    """Apply `shift`, or mark the arguments conditional if its effect cannot be known."""
    count, arguments = words[0] if words else "1", scope.variables["@"]
    if scope.conditional or arguments.conditional or not count.isdecimal():
        scope.mark_conditional("@")
    else:
        scope.store("@", arguments.value[int(count) :], node)


def set_options(words: Sequence[str], node: Node, scope: Scope, uncertain: bool) -> None:
    """Apply the forms of `set` that matter here: `-a`, `-o allexport` and `-- ARGUMENTS`."""
    options = words[: words.index("--")] if "--" in words else words
    for word, following in pairwise([*options, ""]):
        if re.fullmatch(r"[-+]\w+", word) and ("a" in word or following == "allexport"):
            scope.export_all = word[0] == "-"
    if "--" in words:
        scope.store("@", list(words[len(options) + 1 :]), node, uncertain=uncertain)


def store_unknown(words: Sequence[str], node: Node, scope: Scope) -> None:
    """Give unknown values to the names that `read`, or a `for` loop, fills in."""
    for name in filter(str.isidentifier, words):
        scope.store(name, f"{UNKNOWN}${name}", node)


def positionals(words: Sequence[str]) -> dict[str, Variable]:
    """Return `words` as the variable `@`, which holds a script's or a function's arguments."""
    return {"@": Variable(list(words), "the command", exported=False)}


def assignments_in(words: Sequence[str], where: str) -> dict[str, Variable]:
    """Return the `NAME=value` words as variables, as `env` or another wrapper would set them."""
    matches = filter(None, map(ASSIGNMENT.fullmatch, words))
    return {match[1]: Variable(match[2], where) for match in matches}


def refuse_space(name: str, node: Node, scope: Scope) -> None:
    """Record `NAME = value` as a problem."""
    scope.problems.append(f"{scope.where(node)}: a shell allows no space in `{name}=`")


def warn_of_unseen_variables(node: Node, scope: Scope) -> None:
    scope.warnings.append(
        f"{scope.where(node)} sets variables from a command's output, and they are not checked. "
        "If they come from a file, give it as an --env-file"
    )
