"""Follows a shell script's assignments to its serve command. Nothing in it is ever run."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ..errors import BadInput
from .arguments import launch_end
from .conditions import decide
from .expansion import Expander, text_of
from .scope import UNKNOWN, Launch, Scope, Variable, is_ours

MAX_STEPS, MAX_DEPTH = 100_000, 100
BRANCHES = ("case_statement", "while_statement", "for_statement")
# They start nothing, though they may mention a server.
NOT_LAUNCHERS = ("echo", "printf", "pkill", "pgrep", "grep", "killall", "logger")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
QUOTED_LAUNCH = re.compile(r"\s-m\s+sglang\.launch_server|\bsglang\s+serve\b")
RUNS_A_STRING = re.compile(r"eval|-[a-z]*c|(.*/)?(tmux|ssh)")
# How people comment on one line of a continued command. The grammar ends the command there.
BACKQUOTED_COMMENT = re.compile(r"`#[^`\n]*`")


class Shell:
    """A branch that cannot be decided is taken, and what it sets is marked as conditional."""

    def __init__(self, scope: Scope, source: Callable[[str, str], None]) -> None:
        """`source` is given each file that the script includes, and where it does so."""
        self._scope, self._source = scope, source
        self._functions: dict[str, Node] = {}
        self._file, self._export_all, self._conditional = "", False, False
        self._steps = self._depth = 0

    def read(self, text: str, file: str) -> None:
        source = BACKQUOTED_COMMENT.sub("", f"{text}\n").encode()
        root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
        outer, self._file = self._file, file
        self._walk(root)
        if root.has_error:
            while broken := [child for child in root.children if child.has_error]:
                root = broken[0]
            # The grammar also balks at some valid shell, which need not be the part that matters.
            complaints = self._scope.warnings if self._scope.launches else self._scope.mistakes
            complaints.append(f"{self._where(root)} cannot be read as shell")
        self._file = outer

    def _walk(self, node: Node) -> None:
        self._steps, self._depth = self._steps + 1, self._depth + 1
        if self._steps > MAX_STEPS or self._depth > MAX_DEPTH:
            raise BadInput(f"{self._where(node)}: the script is too long, or nests too deeply")
        if node.type == "variable_assignment":
            self._assign(node, self._scope.variables, self._export_all)
        elif node.type == "declaration_command":
            self._declare(node)
        elif node.type == "unset_command":
            for name in node.named_children:
                self._scope.variables.pop(text_of(name), None)
        elif node.type == "function_definition":
            self._functions[text_of(node.named_children[0])] = node.named_children[-1]
        elif node.type == "command":
            self._command(node)
        elif node.type == "if_statement":
            self._if(node)
        elif node.type == "list":
            holds = decide(node.children[0], self._scope)
            self._walk(node.children[0])
            if holds in (None, node.children[1].type == "&&"):
                self._branch(node.named_children[1:], certain=holds is not None)
        elif not self._never_loops(node):
            self._branch(node.named_children, certain=node.type not in BRANCHES)
        self._depth -= 1

    def _if(self, node: Node) -> None:
        certain = True
        later = [child for child in node.named_children if child.type.endswith("_clause")]
        for clause in (node, *later):
            own = [child for child in clause.named_children if child not in later]
            holds = clause.type == "else_clause" or (decide(own[0], self._scope) if own else None)
            certain &= holds is not None
            if holds is not False:
                self._branch(own, certain)
            if holds:
                break

    def _never_loops(self, node: Node) -> bool:
        """As where a script parses options of its own, and was given none."""
        is_while = node.type == "while_statement" and node.children[0].type == "while"
        return is_while and decide(node.children[1], self._scope) is False

    def _branch(self, nodes: Sequence[Node], certain: bool) -> None:
        outer = self._conditional
        self._conditional |= not certain
        for node in nodes:
            self._walk(node)
        self._conditional = outer

    def _assign(self, node: Node, variables: dict[str, Variable], export: bool) -> None:
        name, right = text_of(node.children[0]), node.child_by_field_name("value")
        earlier, expander = variables.get(name), Expander(self._scope)
        kept = earlier.value if earlier and node.children[1].type == "+=" else ""
        value: str | list[str]
        if right and right.type == "array":
            value = [
                *(kept if isinstance(kept, list) else ()),
                *expander.words(right.named_children),
            ]
        else:
            value = (kept if isinstance(kept, str) else "") + (
                expander.value(right) if right else ""
            )
        export |= bool(earlier and earlier.exported)
        conditional = self._conditional or bool(expander.doubtful)
        conditional |= bool(kept and earlier and earlier.conditional)
        variables[name] = Variable(value, self._where(node), export, conditional)

    def _declare(self, node: Node) -> None:
        variables = self._scope.variables
        export = self._export_all or bool(re.match(r"export\s|\w+\s+-\w*x", text_of(node)))
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, variables, export)
            elif match := ASSIGNMENT.fullmatch(word := Expander(self._scope).value(child)):
                variables[match[1]] = Variable(
                    match[2], self._where(node), export, self._conditional
                )
            elif export and word in variables:
                variables[word] = variables[word]._replace(exported=True)
            elif is_ours(word) and re.search(rf"{re.escape(word)}\s+=", text_of(node)):
                self._spaced(word, node)

    def _command(self, node: Node) -> None:
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        while prefixes and _line_ends_after(prefixes[0], node):  # The grammar runs lines together.
            self._walk(prefixes.pop(0))
        expander = Expander(self._scope)
        nodes = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = expander.words(nodes)
        name, *rest = words or [""]
        if name == "set":
            self._set_options(rest)
        elif name in (".", "source") and rest:
            self._source(rest[0], self._where(node))
        elif is_ours(name) and rest and rest[0].startswith("="):
            self._spaced(name, node)
        elif body := self._functions.pop(name, None):  # Popped, so that it cannot recurse.
            outer = self._scope.variables["@"]
            self._scope.variables |= positionals(rest)
            self._walk(body)
            self._scope.variables |= positionals(outer.value)
            self._functions[name] = body
        elif name not in NOT_LAUNCHERS:
            self._launch(node, prefixes, words, expander)

    def _launch(
        self, node: Node, prefixes: Sequence[Node], words: list[str], used: Expander
    ) -> None:
        variables, where = dict(self._scope.variables), self._where(node)
        for prefix in prefixes:
            self._assign(prefix, variables, export=True)
        if end := launch_end(words):
            variables |= assignments_in(words[:end], where)
            self._scope.launches.append(Launch(words, variables, where, used.unset, used.doubtful))
        elif (quoted := next(filter(QUOTED_LAUNCH.search, words), None)) and any(
            map(RUNS_A_STRING.fullmatch, words)
        ):
            earlier, outer = len(self._scope.launches), self._scope.variables
            self._scope.variables = variables
            code = " ".join(words[1:]) if words[0] == "eval" else quoted
            self.read("\n" * node.start_point[0] + code.replace(UNKNOWN, ""), self._file)
            self._scope.variables = outer
            for launch in self._scope.launches[earlier:]:
                launch.unset += used.unset
                launch.doubtful += used.doubtful

    def _set_options(self, words: Sequence[str]) -> None:
        for word, following in pairwise([*words, ""]):
            if re.fullmatch(r"[-+]\w+", word) and ("a" in word or following == "allexport"):
                self._export_all = word[0] == "-"

    def _spaced(self, name: str, node: Node) -> None:
        self._scope.mistakes.append(f"{self._where(node)}: a shell allows no space in `{name}=`")

    def _where(self, node: Node) -> str:
        return f"{self._file}, line {node.start_point[0] + 1}"


def positionals(words: Sequence[str]) -> dict[str, Variable]:
    values = {"@": list(words)} | dict(zip("123456789", [*words, *[""] * 9], strict=False))
    values["#"] = str(len(words))
    return {name: Variable(value, "the command", exported=False) for name, value in values.items()}


def assignments_in(words: Sequence[str], where: str) -> dict[str, Variable]:
    """Those given to `env`, or to another wrapper."""
    matches = filter(None, map(ASSIGNMENT.fullmatch, words))
    return {match[1]: Variable(match[2], where) for match in matches}


def _line_ends_after(prefix: Node, command: Node) -> bool:
    source, start = command.text or b"", command.start_byte
    leading = [c for c in command.children if c.type in ("variable_assignment", "command_name")]
    return any(
        re.search(rb"(?<!\\)\n", source[a.end_byte - start : b.start_byte - start])
        for a, b in pairwise(leading[leading.index(prefix) :])
    )
