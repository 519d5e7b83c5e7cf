"""Wherever the reader finds a server, real bash starts that very command, with those variables."""

import random
import subprocess
from collections import Counter

import pytest

from sglang_wavefill.deploy.command import read_launch
from sglang_wavefill.engines.common.args import UNKNOWN
from sglang_wavefill.errors import CannotTell, Failed

NAMES = "V_A", "V_B", "V_C"
SPY = '#!/bin/sh\nprintf "%s\\0" "$@" >"$HOME/words"; /usr/bin/env -0 >"$HOME/variables"\n'
ARGUMENTS = ["one", "two words", ""]
# Most of these are outside the subset, and would mislead a reader that guessed.
ODD_LINES = [
    "f() { export V_A=f; }; f | cat", "(V_A=sub)", "for V_A in 1 2; do :; done", "eval V_A=e",
    "read V_A </dev/null", "shift", "set -- x", "export V_A=p | cat", "V_A=bg &", "IFS=,",
    "V_B=${V_A#a}", "V_B=$((1+1))", "cat <<EOF\nV_A=h\nEOF", "readonly V_A", "export -n V_A",
    "V_A = 1", "echo V_A=w >made.env; . ./made.env", "missing-program", "grep -q x /dev/null",
    "V_B=`echo b`", ": $(echo ${V_A:=s})", "cd /no/such", "echo >/no/such/log", "fi", "a;;",
    "V_A=1 :", "V_A=2 . ./site.env", "printf -v V_A p", "export V_A=1 V_A+=2", "mkdir sub",
    "case a in a) V_A=c;; esac", "export $V_A", "unset L", "V_A=(x)", "L=x", "set -n", 'echo "',
]  # fmt: skip


class Scripts:
    """Writes random scripts, mostly within the subset."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def one_of(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def some(self, part, most, between=" "):
        return between.join(part() for _ in range(self.rng.randint(1, most)))

    def name(self):
        return self.rng.choice(NAMES)

    def expansion(self):
        def with_operator():
            operator = self.one_of(":-", ":-", "-", ":+", "+", ":=", "=", ":?")
            word = self.one_of("", "d", "d e", '"q r"', '""', "~/t", self.expansion)
            return f"${{{self.name()}{operator}{word}}}"

        plain = f"${self.name()}", f"${{{self.name()}}}", "$1", "$2", "${3:-z}", "${4-z}", "$#"
        lists = "$@", "$*", "${L[@]}", "${L[*]}"
        outputs = '$(dirname "$0")', "$(cd sub && pwd)", "$(basename a/b/)", "$(cat note)"
        return self.one_of(with_operator, with_operator, *plain, self.one_of(*lists, *outputs))

    def word(self):
        def part():
            literal = self.one_of("a", "4", "--x", "a=b", "''", "'$s t'", r"\ ", r"\$", "x#", '""')
            odd = self.one_of("~/h", "{a,b}", "*", "\\\n", '"\\"\\n"', "'{\"a\":1}'", "[4]")
            quoted = f'"{self.one_of("", "", "p ")}{self.expansion()}"'
            return self.one_of(literal, literal, literal, self.expansion, quoted, quoted, odd)

        return self.some(part, 2, "")

    def assignment(self):
        return f"{self.name()}{self.one_of('=', '=', '=', '+=')}{self.word()}"

    def test(self):
        left = self.one_of(f'"${{{self.name()}:-}}"', f'"${{{self.name()}-4}}"', self.word)
        right = self.one_of("a", '""', "4", "*a*", '"*"', self.word)
        test = self.one_of(
            f"-n {left}", f"-z {left}", f"{left} = {right}", f"{left} != {right}", f"{left} -gt 2",
            "-f site.env", "-d site.env", "-e new", "-d new", left,
        )  # fmt: skip
        test = self.one_of("", "", "! ") + test
        return self.one_of("", "", "! ") + self.one_of(f"[ {test} ]", f"[[ {test} ]]", "false")

    def line(self):
        def block():
            return self.some(self.line, 2, "\n")

        return self.one_of(
            self.assignment, lambda: self.some(self.assignment, 2),
            lambda: f"export {self.some(self.assignment, 2)}", lambda: f"export {self.name()}",
            lambda: f"export {self.assignment()}", lambda: f"unset {self.name()}",
            lambda: f"L{self.one_of('=', '+=')}({self.some(self.word, 2)} # why\n)",
            lambda: f"set {self.one_of('-e', '-u', '-a', '+a', '-f', '+e', '-euo pipefail')}",
            lambda: f"if {self.test()}; then\n{block()}\nfi",
            lambda: f"if {self.test()}\nthen {block()}\nelif {self.test()}; then {block()}\n"
            f"else {block()}\nfi",
            lambda: f"{self.test()} {self.one_of('&&', '||')} {self.line()}",
            lambda: f"{self.test()} && {self.assignment()} || {{ {block()}\n}}",
            lambda: self.one_of(
                ". ./site.env", "cd sub", "mkdir -p new/logs", "exit 1", "false | cat", "# it's",
                f"echo {self.word()} >&2", f": {self.expansion()}", "grep -q x note || true",
            ),
            lambda: self.one_of(self.assignment, self.rng.choice(ODD_LINES)),
        )  # fmt: skip

    def script(self):
        shell = self.one_of(*["/bin/bash"] * 4, "/usr/bin/env bash", "/bin/bash -e", "/bin/sh")
        before = self.one_of("", "", f"{self.assignment()} ") + self.one_of("", "exec ")
        before += self.one_of("", "", "nohup ", "env V_A=env ", "env -u V_B ", "nice -n 1 ")
        words = self.some(self.word, 3, self.one_of(" ", " \\\n  ", " `# why` \\\n"))
        serve = self.one_of(*[f"vllm serve {words}"] * 5, """bash -c 'vllm serve $V_A "$1"' 0 x""")
        after = self.one_of("", "", " 2>&1 | cat", " >log 2>&1 --late", " &\nwait", " \\ \n --x")
        return f"#!{shell}\n{self.some(self.line, 4, chr(10))}\n{before}{serve}{after}\n"


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_every_server_that_is_found_is_the_one_that_bash_starts(tmp_path, monkeypatch, seed):
    (tmp_path / "vllm").write_text(SPY)
    (tmp_path / "vllm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path), "V_C": "c c"}
    scripts, counts = Scripts(seed), Counter()
    for number in range(400):
        (folder := tmp_path / str(number)).joinpath("sub").mkdir(parents=True)
        monkeypatch.chdir(folder)
        (folder / "site.env").write_text('V_B="from a file"\n')
        (folder / "note").write_text("a  note\n\n")
        (folder / "serve.sh").write_text(script := scripts.script())
        (folder / "serve.sh").chmod(0o755)
        try:
            launch = read_launch([], ["./serve.sh", *ARGUMENTS], environment)
        except CannotTell:
            continue
        except Failed:
            launch = None
        if launch and UNKNOWN in "".join(launch.words):
            continue  # The check answers "cannot tell" to that.
        (record := tmp_path / "words").unlink(missing_ok=True)
        subprocess.run(
            ["./serve.sh", *ARGUMENTS], env=environment, stdin=subprocess.DEVNULL,
            capture_output=True, timeout=60, check=False,
        )  # fmt: skip
        counts[bool(launch)] += 1
        assert record.exists() == bool(launch), script
        if launch:
            assert launch.words[1:] == record.read_text().split("\0")[:-1], script
            lines = (tmp_path / "variables").read_text().split("\0")[:-1]
            real, found = dict(line.split("=", 1) for line in lines), launch.exported
            for name in (*NAMES, "L"):
                assert UNKNOWN in found.get(name, "") or found.get(name) == real.get(name), script
    assert counts[True] > 80 and counts[False] > 10, counts
