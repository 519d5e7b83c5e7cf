"""Decides a script's test, where that needs only its variables."""

import operator
import re

from tree_sitter import Node

from .expansion import Expander, text_of
from .scope import UNKNOWN, Scope

COMPARISONS = {
    "-eq": operator.eq, "-ne": operator.ne, "-gt": operator.gt, "-ge": operator.ge,
    "-lt": operator.lt, "-le": operator.le,
}  # fmt: skip


def decide(node: Node, scope: Scope) -> bool | None:
    """`None` for anything but one comparison, `-n` or `-z`, in brackets."""
    if node.type != "test_command" or len(node.named_children) != 1:
        return None
    expander, parts = Expander(scope), node.named_children[0].children
    words = [
        expander.value(part) if part.is_named and part.type != "test_operator" else text_of(part)
        for part in parts
    ]
    if expander.doubtful or any(UNKNOWN in word for word in words):
        return None
    match words:
        case ["-n" | "-z" as test, word]:
            return bool(word) == (test == "-n")
        case [left, "=" | "==" | "!=" as test, right] if not re.search(r"[*?[]", right):
            return (left == right) == (test != "!=")
        case [left, test, right] if test in COMPARISONS and left.isdecimal() and right.isdecimal():
            return bool(COMPARISONS[test](float(left), float(right)))
    return None
