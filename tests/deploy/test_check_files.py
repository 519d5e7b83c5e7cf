"""`wavefill check` reads env files, scripts and units as people write them, and never runs them."""

import json
import random
import shlex
import subprocess
import time

import pytest

from sglang_wavefill.deploy.command import read_launch

SERVE = "python -m sglang.launch_server --attention-backend wavefill --model llama-3-8b"
# Each sets TARGET_CTAS to 256 and STRICT, and nothing else of ours.
ALIKE = {
    "plain": "SGLANG_WAVEFILL_TARGET_CTAS=256\nSGLANG_WAVEFILL_STRICT=1",
    "windows": '\ufeff# it\'s ours\r\n\r\nexport SGLANG_WAVEFILL_TARGET_CTAS="256" # x\r\n'
    "  sglang_wavefill_strict = 'True' \r\nARGS=--tp 4 --x\r\nWHO=it's me\r\n; note\r\n",
    "overridden": "SGLANG_WAVEFILL_STRICT=0\nN=256\nSGLANG_WAVEFILL_TARGET_CTAS=${N}\n"
    "#SGLANG_WAVEFILL_NSPLIT=2\nSGLANG_WAVEFILL_STRICT=1\n",
    "one line": "export SGLANG_WAVEFILL_TARGET_CTAS=256 SGLANG_WAVEFILL_STRICT=1\n",
    "script": "#!/bin/bash\r\nN=${N:-256}\r\nexport SGLANG_WAVEFILL_TARGET_CTAS=$N\r\n"
    f"SGLANG_WAVEFILL_STRICT=1 \\\r\n  {SERVE}\r\nexport SGLANG_WAVEFILL_NSPLIT=3\r\n",
    "unit": '[Service]\nEnvironment="SGLANG_WAVEFILL_TARGET_CTAS=256" \\\n  A=1\n'
    f"ExecStart=-/usr/bin/{SERVE}\nEnvironment=SGLANG_WAVEFILL_STRICT=1\n",
}
SCRIPTS = [
    'A=4 B="x y"\nARGS=(--tp "$A" # why\n  --name "$B")\nARGS+=(--z)\nNONE=()\n'
    'launch "${ARGS[@]}" $B "${NONE[@]}" "" \'$A\' a\\ b "$@" 2>&1 | cat',
    'export V_A=1\nV_B=2\nV_C=3; export V_C\nunset V_A\nV_D=4 launch --port=${P:-80} "${V_B} $V_C"',
    'set -a\nV_A="a \\"b\\"\n c"\nset +a\nV_B=1\n: "${M:=m}"\nlaunch $M ${M:+--yes} ${Z:+--no}',
    'main() { local n=$1; launch --tp "$n" "$@"; }\nexport V_A=late\nmain 8 x',
    "cat >/dev/null <<EOF\nit's export V_A=1\nEOF\necho sglang.launch_server >&2\n"
    "launch \\\n  --a \\\n  b",
    'X="--a 1 \\\n --b 2"\nX+=" --c"\nexport "V_A=$X"\nlaunch $X',
    'M=${M:-1}\nif [ "$M" = 1 ]; then A=yes; else A=no; fi\n[ -n "$N" ] && B=set\n'
    'if [[ ${M:-0} == off ]]; then C=1; elif [ $M -gt 0 ]; then C=2; else C=3; fi\n'
    '[ -z "$M" ] || export V_A=1\nif [[ "$M" != 1 ]]; then A+=x; fi\nlaunch $A $B $C',
    'N=8\nCMD="launch --tp $N"\necho "$CMD" >&2\nV_A=1 eval "$CMD" --b',
    "export N=2\nbash -c 'export V_A=1 && launch --tp $N'",
    "launch --tp 8 `# eight cards` \\\n  --b '{\"a\":1}'",
    'A=$1; shift\nif [ "$1" = "two words" ]; then B=--b; fi\nlaunch $A $B $# ${2-none} ${2+x}',
    'set -- --tp 4 "$@"\nshift 1\nlaunch >/dev/stdout 2>&1 "$@" --late',
    'A=4\nf() { local A=8; B=1; [ -z "$1" ] && return; B=2; }\nf\n(A=2)\nlaunch $A $B',
    'export V_A\nV_A=1\neval "export V_B=2"\nf() { launch --x; }\nV_D=4 true\nV_C=3 f',
    "N=4\nenv V_A=1 bash -c 'launch --tp ${N:-8} \"$@\"' name --b",
    'N="a b"\nCMD="launch --name \\"$N\\""\neval $CMD',
    'if [ "$1" = one ]; then exec launch --tp 2; fi\nexec launch --tp 8',
    'S=false\nif $S; then A=--a; fi\n[ "$1" = one ] && B=8 || B=2\nlaunch $A $B',
]  # fmt: skip


@pytest.fixture
def check(wavefill, tmp_path):
    def run(text, *more, name="file"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return wavefill("check --json --gpu h100 --env-file", tmp_path / name, *more)

    return run


@pytest.mark.parametrize("form", ALIKE)
def test_each_form_gives_the_same_settings(check, form):
    done = check(ALIKE[form])
    settings = json.loads(done.out)["settings"]
    assert done.status == 0, done.err
    assert {name: value for name, value in settings.items() if value} == {
        "target_ctas": 256, "strict": True, "route": "auto", "share_prefixes": True,
    }  # fmt: skip


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_is_read_as_bash_runs_it(tmp_path, script):
    (spy := tmp_path / "spy").write_text(
        "#!/usr/bin/env python3\nimport json, os, sys\n"
        "print(json.dumps([sys.argv, {**os.environ}]))"
    )
    spy.chmod(0o755)
    file = tmp_path / "serve.sh"
    file.write_text(script.replace("launch ", f"{spy} -m sglang.launch_server "))
    command = ["bash", str(file), "one", "two words"]
    words, variables = json.loads(subprocess.check_output(command))
    launch, scope = read_launch([], command)
    assert launch.words[launch.words[0] == "exec" :] == words and not scope.problems
    assert {n: v.text for n, v in launch.variables.items() if v.exported and n[:2] == "V_"} == {
        name: value for name, value in variables.items() if name[:2] == "V_"
    }


def test_a_test_is_decided_as_bash_decides_it_or_is_doubted(tmp_path):
    rng = random.Random(0)

    def comparison():
        left, right = rng.choices(['"$A"', '"$E"', '"$N"', "a", '""', "4"], k=2)
        plain = [f"-n {left}", f"-z {left}", f"{left} = {right}", f"{left} != {right}", "$N -gt 2"]
        return rng.choice(["", "", "! "]) + rng.choice(plain)

    def joined(part, joins):
        return part() + "".join(f" {rng.choice(joins)} {part()}" for _ in range(rng.randrange(3)))

    def test():
        single, double = joined(comparison, ["-a", "-o"]), joined(comparison, ["&&", "||"])
        return rng.choice(["", "", "! "]) + rng.choice([f"[ {single} ]", f"[[ {double} ]]"])

    tests = [joined(test, ["&&", "||"]) for _ in range(400)]
    text = "A=a; E=; N=4\n"
    text += "".join(f"if {each}; then R{n}=1; else R{n}=0; fi\n" for n, each in enumerate(tests))
    (file := tmp_path / "serve.sh").write_text(
        text + "echo " + " ".join(f"$R{n}" for n in range(400))
    )
    truths = subprocess.check_output(["bash", file], text=True).split()
    variables = read_launch([file], [])[0].variables
    decided = [n for n in range(400) if not variables[f"R{n}"].conditional]
    assert len(decided) > 60
    assert not [tests[n] for n in decided if variables[f"R{n}"].text != truths[n]]


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ("A=1\n\nSGLANG_WAVEFILL_NSPLIT=lots", 1, "file, line 3: SGLANG_WAVEFILL_NSPLIT='lots'"),
        ("SGLANG_WAVEFIL_STRICT=1", 1, "did you mean SGLANG_WAVEFILL_STRICT"),
        ("SGLANG_WAVEFILL_STRICT: 1", 1, "line 1 is not NAME=value"),
        ("SGLANG_PLATFORM=other", 1, "with SGLANG_PLATFORM set, SGLang does not load our plugin"),
        ("SGLANG_PLUGINS=other", 1, "SGLANG_PLUGINS must list wavefill"),
        (f"SGLANG_WAVEFILL_STRICT=1\n{SERVE}", 1, "line 1: SGLANG_WAVEFILL_STRICT is not exported"),
        (f"export SGLANG_WAVEFILL_STRICT = 1\n{SERVE}", 1, "allows no space"),
        (f'export A="open\n{SERVE}', 1, "cannot be read as shell"),
        (f"{SERVE} --tp $(nproc)", 2, "only running the script would give --tp-size"),
        (f"{SERVE} --tp $TP", 2, "uses $TP, which nothing here sets"),
        ("A=1".encode("utf-16"), 2, "is not UTF-8"),
        ("#" * (1 << 20) + "\n", 2, "is longer than"),
        ("#!/bin/sh\nA=aa\n" + "A=$A$A\n" * 60, 2, "a value in the script is over"),
        ("#!/bin/sh\n" + "(" * 500 + "true" + " )" * 500, 2, "nests too deeply"),
        ("export SGLANG_WAVEFILL_STRICT=1", 0, "systemd's EnvironmentFile takes no `export`"),
        (f'[ -f "$X" ] && export SGLANG_WAVEFILL_NSPLIT=2\n{SERVE}', 0, "under a condition"),
        (f"if hash x; then A=--tp=2; fi\nB=$A\n{SERVE} $B", 0, "uses $B from a branch"),
        (f"while [[ $# -gt 0 ]]; do N=$2; done\n{SERVE} --tp ${{N-8}}", 0, "4/1x128 on each"),
        (f"M=$1\n{SERVE} --model $M", 2, "give them as `-- SCRIPT ARGUMENTS`"),
        (f"{SERVE} $(cat more)", 0, "the arguments from $(cat more) are not checked"),
        (f"{SERVE}\r\n", 0, "has Windows line ends"),
        ("#!/bin/sh\nexec ./other.sh", 1, "no serve command with a model was found"),
        (f"[Service]\nExecStart=/bin/bash -lc 'cd / && {SERVE} --use-ray'", 1, "Ray workers"),
        (f"[Service]\nExecStart={SERVE} \\\n# --tp 2 \\\n; a\n --use-ray", 1, "Ray workers"),
        ("sglang serve --enable-deterministic-inference", 1, "deterministic inference"),
        (f". /no/such.env\n{SERVE}", 0, "/no/such.env was not found"),
        (f"export $(xargs <a.env)\n{SERVE}", 0, "line 1 sets variables from a command's output"),
        (f'eval "$(direnv export)"\n{SERVE}', 0, "line 1 sets variables from a command's output"),
        (f'[ "$EUID" = 0 ] && A=--tp=2\n{SERVE} $A', 0, "uses $A from a branch"),
        (f"f() {{ hash x || return; A=--x; }}\nf\n{SERVE} $A", 0, "uses $A from a branch"),
        (
            f"export SGLANG_WAVEFILL_NSPLIT=x\nhash x && unset SGLANG_WAVEFILL_NSPLIT\n{SERVE}",
            1,
            "'x'",
        ),
        (f"f() {{ exec {SERVE} $1; }}\nf --a &\nf --b", 0, "of 2 serve commands"),
        (f"ARGS=--tp 8\n{SERVE} $ARGS", 1, "line 1: a value with spaces needs quotes"),
        (f'A="--tp 8"\n{SERVE} "$A"', 1, "gives `--tp 8` as one word"),
        (f'[Service]\nEnvironment="A=--tp 8"\nExecStart={SERVE} ${{A}}', 1, "as one word"),
        (f"[Service]\nEnvironmentFile=/no/such\nExecStart={SERVE}", 1, "would not start"),
        (f"[Service]\nEnvironmentFile=-/no/such\nExecStart={SERVE}", 0, "was not found"),
        (f'[Service]\nExecStart={SERVE} "open', 2, "line 2: No closing quotation"),
        (f"HF_HUB_CACHE=/hub {SERVE} --model org/new", 2, "nor in the cache at /hub"),
        (f"{SERVE} --api-key hush", 0, "--model llama-3-8b --api-key REDACTED"),
        (f'A=1 && [ "$A" = 1 ] && B=--x\n{SERVE} $B', 0, "uses $B from a branch"),
        (f'if A=1; [ "$A" = 1 ]; then B=--x; fi\n{SERVE} $B', 0, "uses $B from a branch"),
        (f"{SERVE} --config x.yaml", 0, "--config is not read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(check, text, status, said):
    done = check(text)
    assert done.status == status and said in (done.err if status else done.out)


@pytest.mark.parametrize("first_line", ["", "#!/bin/sh"])
def test_nothing_is_run(check, tmp_path, first_line):
    touch = shlex.join(["touch", str(tmp_path / "ran")])
    text = f"{first_line}\nexport SGLANG_WAVEFILL_NSPLIT=$({touch})\nB=`{touch}`\n{touch}\n"
    done = check(text, "--model", "llama-3-8b")
    assert done.status == 0 and "SGLANG_WAVEFILL_NSPLIT is not checked" in done.out
    assert not (tmp_path / "ran").exists()


def test_a_sourced_file_a_disaggregated_pair_and_added_arguments(check, tmp_path):
    (tmp_path / "site.env").write_text("MODEL=llama-3-70b\nSGLANG_WAVEFILL_STRICT=1\n")
    serve = f"{SERVE} --model $MODEL --tp $(nproc) --disaggregation-mode"
    script = 'HERE="$(cd "$(dirname "$0")" && pwd)"\nset -a; . "$HERE/site.env"\n'
    script += f"{serve} decode &\n{serve} prefill &\nwait"
    found = json.loads(check(script, "--", "--tp", "8").out)
    assert found["facts"]["attention"] == "8/1x128 on each rank" and found["settings"]["strict"]
    assert "of 2 serve commands" in found["warnings"][0]


def test_a_unit_gives_its_script_what_systemd_would(tmp_path):
    (tmp_path / "serve").write_text(f'#!/bin/sh\nexec {SERVE} "$@"')
    (tmp_path / "site.env").write_text("export ARGS=--lost\nNAME=a$b\nPORT=80#1 # web\n")
    (unit := tmp_path / "a.service").write_text(
        f'[Service]\nEnvironment="ARGS=--tp 4"\nEnvironmentFile={tmp_path}/site.env\n'
        f'ExecStart={tmp_path}/serve $ARGS $NONE "${{NAME}} $$x"\n'
    )
    launch, scope = read_launch([unit], [])
    assert launch.words[-3:] == ["--tp", "4", "a$b $x"] and launch.unset == ["NONE"]
    ignored, commented = scope.warnings
    assert "line 1: systemd ignores" in ignored and "keeps the comment in PORT" in commented


def test_a_long_script_is_read_quickly(tmp_path):
    (file := tmp_path / "serve.sh").write_text("".join(f"V{n}=1\necho x\n" for n in range(10_000)))
    start = time.process_time()
    assert "V9999" in read_launch([file], [])[0].variables
    assert time.process_time() - start < 10


def test_a_long_env_file_is_read_quickly(tmp_path):
    lines = "".join(f"V{n}={n}\n" for n in range(20_000))
    (file := tmp_path / "serve.env").write_text(lines + "LAST=${V7}/${V_NONE:-8}/${V_NONE}")
    start = time.process_time()
    assert read_launch([file], [])[0].variables["LAST"].text == "7/8/"
    assert time.process_time() - start < 10
