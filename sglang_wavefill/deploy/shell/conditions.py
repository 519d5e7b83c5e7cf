"""Decides a script's test, where that needs only its variables."""

import operator
import re

from tree_sitter import Node

from sglang_wavefill.engines.common.args import UNKNOWN

from .expansion import Expander, text_of
from .scope import Scope

MAX_TEST_NODES = 200
ASSIGNMENT_NODE = "variable_assignment"
COMPARISON_NODES = ("command", "unary_expression", "binary_expression")
COMPARISONS = {
    "-eq": operator.eq, "-ne": operator.ne, "-gt": operator.gt, "-ge": operator.ge,
    "-lt": operator.lt, "-le": operator.le,
}  # fmt: skip


def decide(node: Node, scope: Scope) -> bool | None:
    """Return whether a test holds, or `None` if that cannot be known without running it.

    Comparisons, `-n`, `-z`, `true` and `false` are decided, and so are `!`, `&&` and `

    ` of them.
    """
    if node.descendant_count > MAX_TEST_NODES:
        return None
    parts = [child for child in node.children if child.type != "comment"]
    match [part.type for part in parts]:
        case ["[" | "[[", _, "]" | "]]"]:
            return decide(parts[1], scope)
        case ["!", _]:
            return None if (holds := decide(parts[1], scope)) is None else not holds
        case [_, "&&" | "||" as join, _]:
            # The right side may test what the left has yet to assign.
            right = (
                None
                if _assigns(parts[0]) and parts[2].type != ASSIGNMENT_NODE
                else decide(parts[2], scope)
            )
            sides, decisive = {decide(parts[0], scope), right}, join == "||"
            return decisive if decisive in sides else None if None in sides else not decisive
    if node.type == ASSIGNMENT_NODE and not re.search(r"\$\(|`", text_of(node)):
        return True  # A plain assignment succeeds, as in `TEST && A=1 || A=2`.
    return _compare(parts, scope) if node.type in COMPARISON_NODES else None


def _assigns(node: Node) -> bool:
    return node.type in (ASSIGNMENT_NODE, "declaration_command") or any(
        map(_assigns, node.children)
    )


def _compare(parts: list[Node], scope: Scope) -> bool | None:
    expander = Expander(scope)
    words = [
        expander.value(part) if part.is_named and part.type != "test_operator" else text_of(part)
        for part in parts
    ]
    if expander.uncertain or any(UNKNOWN in word for word in words):
        return None
    match words:
        case ["true" | "false" as word]:
            return word == "true"
        case ["-n" | "-z" as test, word]:
            return bool(word) == (test == "-n")
        case [left, "=" | "==" | "!=" as test, right] if not re.search(r"[*?[(]", right):
            return (left == right) == (test != "!=")
        case [left, test, right] if test in COMPARISONS and left.isdecimal() and right.isdecimal():
            return bool(COMPARISONS[test](float(left), float(right)))
    return None
