"""Expands a shell word, as far as its value can be known without running anything."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import BadInput

from .scope import Scope, Variable

MAX_VALUE_CHARACTERS = 1 << 20
SET_BY_BASH = re.compile(
    r"BASH\w*|(HOST|OS|MACH)TYPE|HOSTNAME|E?UID|PPID|RANDOM|SECONDS|OPT(ARG|IND)"
)
_BREAK = "\1"  # This separates the words that one expansion gives.


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


class Expander:
    """Expands words in a scope, and notes the `unset` and `uncertain` variables that they use."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.unset: list[str] = []
        self.uncertain: list[str] = []

    def words(self, nodes: list[Node]) -> list[str]:
        """Expand and split `nodes`, as a command's arguments or an array's items."""
        words: list[str] = []
        for node in nodes:
            pieces = self._expand(node, split=True).split(_BREAK)
            quoted_empty = node.type in ("string", "raw_string") and pieces == [""]
            words += pieces if quoted_empty else filter(None, pieces)
        return words

    def value(self, node: Node) -> str:
        """Expand `node` without splitting it, as the right side of an assignment."""
        return self._expand(node, split=False).replace(_BREAK, " ")

    def _expand(self, node: Node, split: bool) -> str:
        text = text_of(node)
        match node.type:
            case "comment":
                return ""
            case "word" | "number" | "variable_name" | "extglob_pattern":
                return re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))
            case "raw_string":
                return text[1:-1]
            case "string":
                return self._joined(self._quoted(node))
            case "concatenation" | "command_name":
                return self._joined(self._expand(child, split) for child in node.children)
            case "simple_expansion" | "expansion":
                value = self._parameter(node)
                return re.sub(r"\s+", _BREAK, value) if split and UNKNOWN not in value else value
        return UNKNOWN + text

    def _quoted(self, node: Node) -> Iterator[str]:
        """Yield the expanded pieces of a double-quoted string.

        They are found by position, since the grammar gives line ends to no node, and spaces to the
        next one.
        """
        source, start = node.text or b"", 1
        for child in (c for c in node.named_children if c.type != "string_content"):
            indent = len(text_of(child)) - len(text_of(child).lstrip())
            yield _unescaped(source[start : child.start_byte - node.start_byte + indent])
            yield self._expand(child, split=False)
            start = child.end_byte - node.start_byte
        yield _unescaped(source[start:-1])

    def _parameter(self, node: Node) -> str:
        """Expand `$A`, `${A}`, `${A[@]}`, or a form with `-`, `=`, `+` or `?`."""
        text = text_of(node).strip()
        form = re.match(r"\$\{?(\w+|[@*#])(?:\[[@*]\])?(?:\}?$|(:?)([-=+?]))", text)
        if not form or form[1] == "0":
            return UNKNOWN + text
        name, colon, operator = form[1].replace("*", "@"), form[2], form[3]
        variable = self._variable(name)
        value = variable.value if variable else ""
        value = value if isinstance(value, str) else _BREAK.join(value)
        is_set = bool(value) if colon else variable is not None
        if operator in (None, "?") or (is_set and operator != "+"):
            self.unset += [name] * (variable is None and name.isidentifier())
            return value or _BREAK * (name == "@" or "[@]" in text)
        if operator == "+" and not is_set:
            return ""
        word = self._joined(self._expand(child, split=False) for child in node.named_children[1:])
        if operator == "=":
            self._scope.store(name, word, node)
        return word

    def _variable(self, name: str) -> Variable | None:
        variable = self._scope.variables.get(name if name.isidentifier() else "@")
        self.uncertain += [name] * bool(variable and variable.conditional)
        if not variable:
            return Variable(f"{UNKNOWN}${name}", "bash") if SET_BY_BASH.fullmatch(name) else None
        if name == "#":
            return variable._replace(value=str(len(variable.value)))
        if name.isdecimal():
            given = variable.value[int(name) - 1 : int(name)]
            return variable._replace(value=given[0]) if given else None
        return variable

    def _joined(self, pieces: Iterator[str]) -> str:
        if len(joined := "".join(pieces)) > MAX_VALUE_CHARACTERS:
            raise BadInput(f"a value in the script is over {MAX_VALUE_CHARACTERS} characters")
        return joined


def _unescaped(quoted: bytes) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", quoted.decode().replace("\\\n", ""))
