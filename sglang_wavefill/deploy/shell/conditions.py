"""Decides a script's test, where that needs only its variables."""

import operator
import re

from tree_sitter import Node

from sglang_wavefill.engines.common.args import UNKNOWN

from .expansion import Expander, text_of
from .scope import Scope

MAX_TEST_NODES = 200
ASSIGNS = "variable_assignment"
COMPARING = ("command", "unary_expression", "binary_expression")
COMPARISONS = {
    "-eq": operator.eq, "-ne": operator.ne, "-gt": operator.gt, "-ge": operator.ge,
    "-lt": operator.lt, "-le": operator.le,
}  # fmt: skip


def decide(node: Node, scope: Scope) -> bool | None:
    """`None` for anything but comparisons, `-n`, `-z`, `true` and `false`, and their joins."""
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
                None if _assigns(parts[0]) and parts[2].type != ASSIGNS else decide(parts[2], scope)
            )
            sides, enough = {decide(parts[0], scope), right}, join == "||"
            return enough if enough in sides else None if None in sides else not enough
    if node.type == ASSIGNS and not re.search(r"\$\(|`", text_of(node)):
        return True  # As in `TEST && A=1 || A=2`.
    return _compare(parts, scope) if node.type in COMPARING else None


def _assigns(node: Node) -> bool:
    return node.type in (ASSIGNS, "declaration_command") or any(map(_assigns, node.children))


def _compare(parts: list[Node], scope: Scope) -> bool | None:
    expander = Expander(scope)
    words = [
        expander.value(part) if part.is_named and part.type != "test_operator" else text_of(part)
        for part in parts
    ]
    if expander.doubtful or any(UNKNOWN in word for word in words):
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
