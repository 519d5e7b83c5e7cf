"""Follows a shell script's control flow to its serve command. Nothing in it is ever run."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile
from shutil import which

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.engines.registry import QUOTED_LAUNCH, launch_end
from sglang_wavefill.errors import BadInput

from . import assignments
from .conditions import decide
from .expansion import Expander, text_of
from .scope import Launch, Scope, is_ours

MAX_STEPS, MAX_DEPTH = 100_000, 100
# These commands start nothing, though they may mention a server.
NOT_LAUNCHERS = ("echo", "printf", "pkill", "pgrep", "grep", "killall", "logger")
RUNS_A_STRING = re.compile(r"-[a-z]*c|(.*/)?(tmux|ssh)")
# People comment on one line of a continued command in this way. The grammar ends the command there.
BACKQUOTED_COMMENT = re.compile(r"`#[^`\n]*`")


class Shell:
    """Walks a script's syntax tree, and records its variables and launches in a `Scope`.

    A branch that cannot be decided is taken, and what it sets is marked as conditional.
    """

    def __init__(self, scope: Scope, source: Callable[[str, str], None]) -> None:
        """Start in `scope`. `source` is called with each included file, and where it is named."""
        self._scope, self._source = scope, source
        self._functions: dict[str, Node] = {}
        self._locals: list[str] = []
        self._returned: bool | None = False  # It is `None` after a conditional `return`.
        self._replaced = False  # An `exec` has replaced the shell with the server.
        self._steps = self._depth = 0

    def read(self, text: str, file: str) -> None:
        scope, source = self._scope, BACKQUOTED_COMMENT.sub("", f"{text}\n").encode()
        root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
        outer_file, returned = scope.file, self._returned
        scope.file = file
        self._walk(root)
        if root.has_error:
            while broken := [child for child in root.children if child.has_error]:
                root = broken[0]
            # The grammar also balks at some valid shell, which need not be the part that matters.
            messages = scope.warnings if scope.launches else scope.problems
            messages.append(f"{scope.where(root)} cannot be read as shell")
        scope.file, self._returned = outer_file, returned
        self._replaced &= self._depth > 0

    def _walk(self, node: Node) -> None:
        scope = self._scope
        self._steps, self._depth = self._steps + 1, self._depth + 1
        if self._steps > MAX_STEPS or self._depth > MAX_DEPTH:
            raise BadInput(f"{scope.where(node)}: the script is too long, or nests too deeply")
        match node.type:
            case "variable_assignment":
                assignments.assign(node, scope)
            case "declaration_command":
                names = assignments.declare(node, scope)
                self._locals += names if node.children[0].type == "local" else []
            case "unset_command":
                assignments.unset(node, scope)
            case "function_definition":
                self._functions[text_of(node.named_children[0])] = node.named_children[-1]
            case "command":
                self._command(node)
            case "subshell":
                with self._restoring(scope.variables):
                    self._branch(node.named_children)
            case "if_statement":
                self._if(node)
            case "list":
                holds = decide(node.children[0], scope)
                self._walk(node.children[0])
                if holds in (None, node.children[1].type == "&&"):
                    self._branch(node.named_children[1:], certain=holds is not None)
            case "while_statement" | "for_statement":
                self._loop(node)
            case _:
                self._branch(node.named_children, certain=node.type != "case_statement")
        self._depth -= 1

    def _if(self, node: Node) -> None:
        certain = True
        later = [child for child in node.named_children if child.type.endswith("_clause")]
        for clause in (node, *later):
            own = [child for child in clause.named_children if child not in later]
            holds = clause.type == "else_clause" or self._holds(clause)
            certain &= holds is not None
            if holds is not False:
                self._branch(own, certain)
            if holds:
                break

    def _holds(self, clause: Node) -> bool | None:
        """Decide an `if` or `elif` clause that has one test.

        Of several statements before `then`, the last may depend on the others.
        """
        before = takewhile(lambda child: child.type != "then", clause.children)
        tests = [child for child in before if child.is_named and child.type != "comment"]
        return decide(tests[0], self._scope) if len(tests) == 1 else None

    def _loop(self, node: Node) -> None:
        """Walk a loop's body once, treating whatever differs between passes as unknown."""
        if node.children[0].type == "while" and decide(node.children[1], self._scope) is False:
            return  # A script that parses options of its own may have been given none.
        if re.search(r"\bshift\b", text_of(node)):
            self._scope.mark_conditional("@")
        if variable := node.child_by_field_name("variable"):
            assignments.store_unknown([text_of(variable)], node, self._scope)
        self._branch(node.named_children, certain=False)

    def _branch(self, nodes: Sequence[Node], certain: bool = True) -> None:
        """Walk statements in order. Unless they are `certain` to run, they are conditional."""
        outer = self._scope.conditional
        for node in nodes:
            if self._returned or self._replaced:
                break
            self._scope.conditional = outer or not certain or self._returned is None
            self._walk(node)
            self._replaced = self._replaced and not _forks(node)
        self._scope.conditional = outer

    def _command(self, node: Node) -> None:
        scope, expander = self._scope, Expander(self._scope)
        prefixes = [child for child in node.children if child.type == "variable_assignment"]
        while prefixes and _line_ends_after(prefixes[0], node):  # The grammar runs lines together.
            self._walk(prefixes.pop(0))
        words = expander.words(_words_of(node))
        with self._restoring([text_of(prefix.children[0]) for prefix in prefixes]):
            for prefix in prefixes:
                assignments.assign(prefix, scope, export=True)
            if prefixes and "=--" in text_of(prefixes[-1]) and self._is_no_command(words):
                scope.problems.append(f"{scope.where(node)}: a value with spaces needs quotes")
            earlier = len(scope.launches)
            self._run(words or [""], node, bool(expander.uncertain))
            for launch in scope.launches[earlier:]:
                launch.unset += expander.unset
                launch.uncertain += expander.uncertain

    def _is_no_command(self, words: list[str]) -> bool:
        name = words[0] if words else ""
        return not (launch_end(words) or "/" in name or name in self._functions or which(name))

    def _run(self, words: list[str], node: Node, uncertain: bool) -> None:
        scope, (name, *rest) = self._scope, words
        if name == "set":
            assignments.set_options(rest, node, scope, uncertain)
        elif name == "shift":
            assignments.shift(rest, node, scope)
        elif name in ("read", "mapfile", "readarray"):
            assignments.store_unknown(rest, node, scope)
        elif name == "return":
            self._returned = None if scope.conditional else True
        elif name in (".", "source") and rest:
            self._source(rest[0], scope.where(node))
        elif name == "eval":
            if rest and rest[0].startswith(UNKNOWN):
                assignments.warn_of_unseen_variables(node, scope)
            self._evaluate(" ".join(rest), node)
        elif is_ours(name) and rest and rest[0].startswith("="):
            assignments.refuse_space(name, node, scope)
        elif name in self._functions:
            self._call(name, rest)
        elif name not in NOT_LAUNCHERS:
            self._launch(words, node)

    def _call(self, name: str, arguments: list[str]) -> None:
        body = self._functions.pop(name)  # Without its definition, it cannot recurse.
        outer_locals, returned = self._locals, self._returned
        self._locals = ["@"]
        with self._restoring(self._locals):
            self._scope.variables |= assignments.positionals(arguments)
            self._walk(body)
        self._locals, self._returned = outer_locals, returned
        self._functions[name] = body

    def _launch(self, words: list[str], node: Node) -> None:
        """Record a command that starts a server, or read the string in which it quotes one."""
        scope, where = self._scope, self._scope.where(node)
        quoted = next(filter(QUOTED_LAUNCH.search, words), None)
        if end := launch_end(words):
            variables = scope.variables | assignments.assignments_in(words[:end], where)
            scope.launches.append(Launch(words, variables, where))
            self._replaced = words[0] == "exec" and not scope.conditional
        elif quoted and any(map(RUNS_A_STRING.fullmatch, words)):
            index, outer = words.index(quoted), scope.variables
            scope.variables = (
                {name: variable for name, variable in outer.items() if variable.exported}
                | assignments.assignments_in(words[:index], where)
                | assignments.positionals(words[index + 2 :])
            )
            self._evaluate(quoted, node)
            scope.variables, self._replaced = outer, False

    def _evaluate(self, code: str, node: Node) -> None:
        self.read("\n" * node.start_point[0] + code.replace(UNKNOWN, ""), self._scope.file)

    @contextmanager
    def _restoring(self, names: Collection[str]) -> Iterator[None]:
        """Restore the variables in `names` on leaving.

        `names` may grow meanwhile, unless it starts empty.
        """
        before = dict(self._scope.variables) if names else {}
        yield
        for name in list(names):
            self._scope.variables.pop(name, None)
            self._scope.variables |= {name: before[name]} if name in before else {}


def _forks(node: Node) -> bool:
    """Return whether a statement runs in a child shell, so that its `exec` replaces only that."""
    following = node.next_sibling.type if node.next_sibling else ""
    return node.type == "subshell" or following in ("&", "|", "|&")


def _words_of(command: Node) -> list[Node]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    # The grammar takes the arguments after a redirection for more of its target.
    if (parent := command.parent) and parent.type == "redirected_statement":
        for redirect in parent.children_by_field_name("redirect"):
            nodes += redirect.children_by_field_name("destination")[1:]
    return nodes


def _line_ends_after(prefix: Node, command: Node) -> bool:
    source, start = command.text or b"", command.start_byte
    leading = [c for c in command.children if c.type in ("variable_assignment", "command_name")]
    return any(
        re.search(rb"(?<!\\)\n", source[a.end_byte - start : b.start_byte - start])
        for a, b in pairwise(leading[leading.index(prefix) :])
    )
