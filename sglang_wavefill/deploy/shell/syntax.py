"""Parses the part of bash that we follow. Any other syntax raises `CannotTell`."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from sglang_wavefill.deploy.launch import unknown
from sglang_wavefill.errors import CannotTell


class Text(NamedTuple):
    text: str
    quoted: bool


class Parameter(NamedTuple):
    """`$name`, or `${name}` with perhaps an operator such as `:-` and its word."""

    name: str
    operator: str
    word: "Word"
    quoted: bool


class Output(NamedTuple):
    """`$(body)`."""

    body: "Statement"
    quoted: bool


Word = list[Text | Parameter | Output]


class Assignment(NamedTuple):
    name: str
    appends: bool
    is_array: bool
    words: list[Word]


class Command(NamedTuple):
    where: str
    assignments: list[Assignment]
    """Those before the command, or those after `export`."""
    words: list[Word]
    targets: list[Word]
    """What its output is redirected to."""


class Compound(NamedTuple):
    """Statements under `;`, `&`, `&&`, `||`, `|`, `!`, `if` or `[[`, which is its `kind`."""

    where: str
    kind: str
    parts: "list[Statement]"


Statement = Command | Compound

_END = r"(?=[ \t\n;&|<>()]|\Z)"
_CLOSER = rf"(then|elif|else|fi|\}}){_END}|\)|\Z"
_KEYWORD = rf"(for|while|until|case|select|coproc|do|done|esac|in|function|\]\]|!){_END}"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TEST = r"(! )*(x|-[defnz] x|x ([!=]?=|-(eq|ne|lt|le|gt|ge)) x)"
_IN_BRACES = r"""[^{}'"\\$`]+"""


class Parser:
    """A recursive-descent parser over one script's text."""

    def __init__(self, text: str, file: str, numbered: bool = True) -> None:
        """Unless it is `numbered`, the text is within one line, and `file` names that line."""
        self._text, self._file, self._numbered, self._at = text, file, numbered, 0
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    def lines(self) -> Iterator[Statement]:
        """Yield each line's statements. As in bash, a line is parsed only once it is reached."""
        while not self._token(r"\Z", lines=True):
            yield self._block(r"\n|\Z", lines=False)

    @property
    def _where(self) -> str:
        line = bisect_left(self._line_ends, self._at) + 1
        return f"{self._file}, line {line}" if self._numbered else self._file

    def _refuse(self) -> NoReturn:
        # No more than a keyword is shown, since the rest may hold a key.
        match = self._take(rf"{_KEYWORD}|[^\w\s]{{1,3}}")
        shown = f"`{match[0]}`" if match else "this line"
        raise CannotTell(f"{self._where}: {shown} is not in the part of bash that is followed")

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match

    def _token(self, pattern: str, lines: bool = False) -> re.Match[str] | None:
        """Skip blanks and comments, and also line ends if `lines`. Then take `pattern`."""
        while self._take(r"[ \t]+|\\\n|#.*|`#[^`\n]*`(?= )" + r"|\n+" * lines):
            pass
        return self._take(pattern)

    def _enclosed(self, closer: str) -> Statement:
        if not (body := self._block()).parts or not self._take(closer):
            self._refuse()
        return body if body.parts[1:] else body.parts[0]

    def _block(self, closer: str = _CLOSER, lines: bool = True) -> Compound:
        block = Compound(self._where, ";", [])
        while not self._token(f"(?={closer})", lines):
            statement = self._pipeline()
            while operator := self._token(r"&&|\|\|"):
                statement = Compound(statement.where, operator[0], [statement, self._pipeline()])
            if self._take("&"):
                statement = Compound(statement.where, "&", [statement])
            elif not self._take(r";(?!;)|(?=[\n)]|\Z)"):
                self._refuse()
            block.parts.append(statement)
        return block

    def _pipeline(self) -> Statement:
        negated, stages = self._token(f"!{_END}", lines=True), [self._statement()]
        while self._token(r"\|(?!\|)&?"):
            stages.append(self._statement())
        whole = Compound(stages[0].where, "|", stages) if stages[1:] else stages[0]
        return Compound(whole.where, "!", [whole]) if negated else whole

    def _statement(self) -> Statement:
        if self._token(rf"(?={_KEYWORD}|{_CLOSER}|[;&|])", lines=True):
            self._refuse()
        where = self._where
        if self._take(f"if{_END}"):
            return self._if(where)
        if self._take(rf"\{{{_END}"):
            return Compound(where, ";", [self._enclosed(r"\}")])
        if self._take(rf"\[\[{_END}"):
            words = []
            while not self._token(rf"\]\]{_END}"):
                words.append(self._word())
            if not re.fullmatch(_TEST, " ".join(map(_operator_or_x, words))):
                self._refuse()
            return Compound(where, "[[", [Command(where, [], words, [])])
        return self._command(where)

    def _if(self, where: str) -> Compound:
        parts = [self._enclosed("then"), self._enclosed("(?=elif|else|fi)")]
        if self._take("elif"):
            parts.append(self._if(self._where))
        elif not self._take("fi") and self._take("else"):
            parts.append(self._enclosed("fi"))
        return Compound(where, "if", parts)

    def _command(self, where: str) -> Command:
        command = Command(where, [], [], [])
        exports = self._take(f"export{_END}")
        command.words.extend([[Text("export", False)]] if exports else [])
        while not self._token(r"(?=[\n;|)]|&(?!>)|\Z)"):
            if self._take(rf"(\d?>&[12]|< */dev/null){_END}"):
                command.targets.append([Text("/dev/null", False)])
            elif self._take(r"[\d&]?>>?[ \t]*"):
                command.targets.append(self._word())
            elif (exports or not command.words) and (match := self._take(rf"({_NAME})(\+?)=")):
                is_array, words = bool(self._take(r"\(")), []
                while is_array and not self._token(rf"\){_END}", lines=True):
                    words.append(self._word())
                words += [] if is_array or self._take(_END) else [self._word()]
                command.assignments.append(Assignment(match[1], bool(match[2]), is_array, words))
            else:
                command.words.append(self._word())
        return command

    def _word(self, end: str = _END, plain: str = r"""[^ \t\n;&|<>()'"\\$`]+""") -> Word:
        """Parse a word that is outside double quotes. `plain` matches its ordinary characters."""
        if end == _END and self._take(end):
            self._refuse()
        stand_in = Text(unknown(self._where), False)
        word: Word = [Parameter("HOME", "-", [stand_in], True)] if self._take("~(?=/)") else []
        while not self._take(end):
            if match := self._take(plain):
                word.append(Text(match[0], False))
            elif match := self._take(r"'([^']*)'|\\(.)|\\\n"):
                word += [Text(match[1] or match[2] or "", True)] * (match[0] != "\\\n")
            elif self._take(r"\$'\\r'"):
                word.append(Text("\r", True))
            elif self._take('"'):
                word += self._quoted() or [Text("", True)]
            else:
                word.append(self._expansion(quoted=False))
        # Braces may make several words, and another tilde may name a home.
        bare = "".join(part.text for part in word if isinstance(part, Text) and not part.quoted)
        return word + [stand_in] * ("~" in bare or ("{" in bare and ("," in bare or ".." in bare)))

    def _quoted(self, closer: str = '"', plain: str = r'[^"\\$`]+') -> Word:
        word: Word = []
        while not self._take(closer):
            if match := self._take(plain):
                word.append(Text(match[0], True))
            elif closer == '"' and (match := self._take(r'\\([$`"\\])|\\\n|(\\)')):
                word.append(Text(match[1] or match[2] or "", True))
            else:
                word += self._quoted() if self._take('"') else [self._expansion(quoted=True)]
        return word

    def _expansion(self, quoted: bool) -> Parameter | Output:
        if self._take(r"\$\((?!\()"):
            return Output(self._enclosed(r"\)"), quoted)
        if match := self._take(rf"\$({_NAME}(?!\w|\\\n)|[0-9@*#?!$])") or self._take(
            rf"\$\{{({_NAME}(\[[@*]\])?|BASH_SOURCE\[0\]|[0-9@*#])\}}"
        ):
            return Parameter(match[1], "", [], quoted)
        if match := self._take(rf"\$\{{({_NAME}|[1-9])(:?[-=+?])"):
            word = (self._quoted if quoted else self._word)(r"\}", _IN_BRACES)
            return Parameter(match[1], match[2], word, quoted)
        self._refuse()


def _operator_or_x(word: Word) -> str:
    match word:
        case [Text(text, False)] if re.fullmatch(r"[!=]+|-[a-zA-Z]+", text):
            return text
    return "x"
