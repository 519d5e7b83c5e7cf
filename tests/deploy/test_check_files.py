"""`wavefill check` reads env files, scripts and units exactly or not at all, and never runs them.

test_versus_bash.py compares random scripts with bash.
"""

import json
import subprocess
import sys

import pytest

from sglang_wavefill.deploy import check as check_module
from sglang_wavefill.deploy import unit as unit_module
from sglang_wavefill.deploy.command import read_launch
from sglang_wavefill.deploy.unit import read_env_file

FLAG = "--attention-backend wavefill"
STOCK = "python -m sglang.launch_server --model llama-3-8b"
SERVE = f"{STOCK} {FLAG}"
CTAS, STRICT = "SGLANG_WAVEFILL_TARGET_CTAS", "SGLANG_WAVEFILL_STRICT"
BOTH = f"export {CTAS}=256 {STRICT}=1\n"
PASSES, FAILS, CANNOT_TELL = range(3)
# Each gives the server these two settings, and no other.
ALIKE = {
    "plain": f"{CTAS}=256\n{STRICT}=1",
    "windows": f"\ufeff# it's ours\r\n\r\n{CTAS}=\"256\"\r\n  sglang_wavefill_strict = 'True' \r\n"
    "ARGS=--tp 4 --x\r\nWHO=it's me\r\n; note\r\n",
    "overridden": f"{STRICT}=0\nN=256\n{CTAS}=${{N}}\n#SGLANG_WAVEFILL_NSPLIT=2\n{STRICT}=1\n",
    "an env file with a shebang": f"#!/bin/bash\n{CTAS}=256\n{STRICT}=1\n",
    "script": f"#!/bin/bash\nexport {CTAS}=${{N:-256}}\n{STRICT}=1 \\\n  {SERVE}\n"
    "export SGLANG_WAVEFILL_NSPLIT=3\n",
    "own folder": 'set -euo pipefail\nHERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\n'
    'source venv/bin/activate\nset -a; . "$HERE/site.env"; set +a\nmkdir -p logs\n'
    f'pkill -f sglang.launch_server || true\nnohup {SERVE} > "logs/$(date +%F).log" 2>&1 &\nwait',
    "the exact way": f'set -eu\n{BOTH}command=({STOCK} ${{WAVEFILL_FLAGS:-}} {FLAG})\n'
    'wavefill check --at-start -- "${command[@]}" || [ $? != 1 ] || exit 1\n'
    'exec "${command[@]}"',
    "uv and numactl": f'{BOTH}exec numactl --cpunodebind=0 -m 0 uv run --no-sync {SERVE} '
    '--host "$(hostname)" | tee log',
    "docker": f"docker rm -f llm || true\nexport {CTAS}=256\ndocker run -d --gpus all --ipc=host "
    f"--env-file site.env -e {CTAS} --name llm my/sglang:1 {SERVE}",
    "vLLM's image": f"docker run --rm --gpus 1 -v $PWD:/m -e {CTAS}=256 --env={STRICT}=1 "
    f"vllm-wavefill:latest --model /m/model {FLAG}",
    "a unit that waits": f"[Service]\nType=simple\nStandardOutput=append:/tmp/log\nPrivateTmp=\n"
    f"Environment={CTAS}=256 {STRICT}=1\nExecStart=/bin/sh -c '{SERVE} & wait'\n",
    "unit": f'[Service]\nEnvironment="{CTAS}=256" \\\n# a note\n  A=1\nExecStart=/bin/false\n'
    f"ExecStart=\nExecStart=-/usr/bin/{SERVE}\nEnvironment={STRICT}=1\n",
}  # fmt: skip


@pytest.fixture
def check(wavefill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"model_type": "llama", "num_attention_heads": 32, "head_dim": 128}
    beside = {
        "site.env": f"{CTAS}=256\n{STRICT}=1\n",
        "venv/bin/activate": "deactivate () { :; }\n",
        "model/config.json": json.dumps(config | {"num_key_value_heads": 8}),
    }
    for name, text in beside.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(text, *more):
        (tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return wavefill("check --json --gpu h100 --env-file file", *more)

    return run


@pytest.mark.parametrize("form", ALIKE)
def test_each_form_gives_the_same_settings(check, form):
    done = check(ALIKE[form])
    assert done.status == PASSES, done.err
    assert {name: value for name, value in json.loads(done.out)["settings"].items() if value} == {
        "target_ctas": 256, "strict": True, "route": "auto", "share_prefixes": True, "race": True,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("A=1\n\nSGLANG_WAVEFILL_NSPLIT=lots", "file, line 3: SGLANG_WAVEFILL_NSPLIT='lots'"),
        ("WAVEFILL_STRICT=1", f"did you mean {STRICT}"),
        (f"{STRICT}: 1", f"line 1: `{STRICT}:` is run as a command"),
        ("SGLANG_PLATFORM=other", "with SGLANG_PLATFORM set, SGLang does not load our plugin"),
        ("SGLANG_PLUGINS=other", "SGLANG_PLUGINS must list wavefill"),
        (f"export {STRICT} = 1\n{SERVE}", "allows no space"),
        (f"{STRICT}=1\n{SERVE}", f"line 1: {STRICT} does not reach the server"),
        (f"{BOTH}env -i {SERVE}", "does not reach the server"),
        (f"{BOTH}docker run image {SERVE}", "does not reach the server"),
        (STOCK, "line 1 lacks `--attention-backend wavefill`"),
        (f"{STOCK} \\\n # --tp 2 \\\n {FLAG}", "lacks"),
        (f"{STOCK}\n {FLAG}", "lacks"),
        (f"{SERVE} \\ \n --tp 2", "gives ` ` as an argument"),
        (f"{STOCK} --attention-backend wavefil", "did you mean `wavefill`"),
        (f"{SERVE}\r\n", "has Windows line ends"),
        (f'A="--tp 8"\n{SERVE} "$A"', "gives `--tp 8` as one word"),
        (f"set -u\n{SERVE} $NO_SUCH", "line 2: $NO_SUCH is not set"),
        (f'if [ -z "$NO_SUCH" ]; then\nexit 1\nfi\n{SERVE}', "line 2 exits"),
        (f"echo starting\n# {SERVE}", "there is no serve command"),
        (f"[Service]\nExecStart=/bin/sh -c 'cd / && {SERVE} --use-ray'", "Ray workers"),
        (f"[Service]\nExecStart={SERVE} \\\n# --tp 2 \\\n; a\n --use-ray", "Ray workers"),
        (f'[Service]\nEnvironment="A=--tp 8"\nExecStart={SERVE} ${{A}}', "as one word"),
        (f"[Service]\nExecStart={SERVE} > /var/log/a 2>&1", "gives `>` as an argument"),
        (f"[Service]\nExecStart=A=1 {SERVE}", "a program's name or full path"),
        (f"[Service]\nExecStart={STOCK}\nExecStart={SERVE}", "has 2 ExecStart lines"),
        (f"[Service]\nExecStart={SERVE}\n[Install]\nEnvironment=A=1", "line 4 is not a setting"),
        (f"[Service]\nEnvironment=A={FLAG}\nExecStart={STOCK} $A", "Quote all of NAME=value"),
        (f"[Service]\n{STRICT}=1\nExecStart={SERVE}", "line 2 does not begin with `Environment=`"),
        (f"[Service]\nEnvironmentFile=site.env\nExecStart={SERVE}", "not absolute"),
        (f"[Service]\nEnvironmentFile=/no/such\nExecStart={SERVE}", "would not start"),
        (f"[Unit]\nAssertPathExists=/no/such\n[Service]\nExecStart={SERVE}", "would not start"),
        (f"[Service]\nWorkingDirectory=model\nExecStart={SERVE}", "that is not absolute"),
        (f'[Service]\nExecStart={SERVE} "open', "line 2: a quote is not closed"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_fails(check, text, said):
    done = check(text)
    assert done.status == FAILS and said in done.err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"TP=$(nproc)\n{SERVE} --tp $TP", "line 1: only running this line"),
        (f"{SERVE} --host $(hostname)", "line 1: only running this line"),
        (f"export {CTAS}=$(nproc)\n{SERVE}", f"line 1: only running this line would give ${CTAS}"),
        (f"export SGLANG_PLATFORM=$(date)\n{SERVE}", "would give $SGLANG_PLATFORM"),
        (f"export $(xargs <site.env)\n{SERVE}", "line 1"),
        (f"\nfor n in 1; do :; done\n{SERVE}", "line 2: `for` is not in the part of bash"),
        (f"main() {{ {SERVE}; }}\nmain", "line 1: `()` is not in the part of bash"),
        (f'eval "$(direnv export)"\n{SERVE}', "this `eval` is not followed"),
        (f"if nvidia-smi; then A=1; fi\n{SERVE}", "line 1: only running this test"),
        (f"set -e\npip check\n{SERVE}", "line 2: only running it would tell whether `set -e`"),
        (f"export A=1 | cat\n{SERVE}", "in a subshell"),
        (f". /no/such.env\n{SERVE}", "/no/such.env was not found"),
        (f"cp other site.env\n. site.env\n{SERVE}", "an earlier line may change it"),
        (f"{SERVE} >/no/such/log", "the folder /no/such is not on this machine"),
        (f"#!/bin/sh\nA=(1)\n{SERVE}", "needs bash"),
        (f"{SERVE} &\n{SERVE}", "line 2 starts a second server"),
        (f"python3 -m dynamo.vllm {FLAG}", "`dynamo.vllm` is not a launcher that we know"),
        (f"srun {SERVE}", "`srun` is not a launcher that we know"),
        (f"docker run --mount a image {SERVE}", "the option --mount of `docker run`"),
        (f"docker run image {FLAG}", "the entry point of image is not known"),
        (f"docker run --gpus 1 image {SERVE} --model model", "would not find model where we do"),
        (f"bash -lc '{SERVE}'", "the shell's option -l"),
        (f"{SERVE} --config x.yaml", "--config is not read"),
        (f"{SERVE} --served-model-name $NO_SUCH", "--served-model-name: expected"),
        (f'{SERVE} --trust-remote-code "$NO_SUCH"', "a word that belongs to no option"),
        (f"{SERVE} \N{EM DASH}tp 2", "a word that belongs to no option"),
        (f"vllm serve model other {FLAG}", "a word that belongs to no option"),
        (f"python -m sglang.launch_server model {FLAG}", "a word that belongs to no option"),
        (f"[Service]\nExecStart={SERVE} # a note", "a word that belongs to no option"),
        (f"HF_HUB_CACHE=/hub {SERVE} --model org/new", "nor in the cache at /hub"),
        (f"[Service]\nPassEnvironment=A\nExecStart={SERVE}", "PassEnvironment is not followed"),
        (f"[Service]\nType=notify\nExecStart={SERVE}", "line 2: we do not know whether"),
        (f"[Service]\nPrivateDevices=yes\nExecStart={SERVE}", "with this PrivateDevices"),
        (f"[Unit]\nRequisite=a.service\n[Service]\nExecStart={SERVE}", "with this Requisite"),
        (f"[Service]\nExecStartPre=/bin/mkdir /tmp\nExecStart={SERVE}", "line 2: only running it"),
        (f"[Service]\nExecStart=/bin/sh -c 'nohup {SERVE} &'", "in the background"),
        (f"[Service]\nExecStart=docker run -d --gpus 1 image {SERVE}", "in the background"),
        (f"docker run --gpus 1 lmsysorg/sglang:v1 {SERVE}", "published without wavefill"),
        (f"docker run image {SERVE}", "without --gpus"),
        (f"{SERVE} >model", "model is a folder"),
        (f"set -e\ntouch /no/such/pid\n{SERVE}", "line 2: only running it would tell"),
        (f"set -e\ncat no such\n{SERVE}", "line 2: only running it would tell"),
        (f"[Service]\nExecStart={SERVE} --tp %H", "line 2: only running this line"),
        ("[Service]\nExecStart=/no/such/serve", "/no/such/serve was not found"),
        ("A=1".encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_it_would_have_to_guess_it_cannot_tell(check, text, said):
    done = check(text)
    assert done.status == CANNOT_TELL and said in done.err
    assert json.loads(done.out)["verdict"] == "cannot tell"


def test_a_program_that_is_not_on_this_machine_is_named(check):
    assert "/no/such/python is not on this machine" in check(f"/no/such/{SERVE}").out


def test_a_hardened_unit_still_shows_its_command_to_what_if_and_the_ab(check, tmp_path):
    assert check(f"[Service]\nProtectSystem=full\nExecStart={SERVE}", "--what-if").status == PASSES
    assert read_launch([tmp_path / "file"], []).words[1:] == SERVE.split()[1:]


def test_a_file_in_the_home_of_no_user_is_named(wavefill):
    done = wavefill("check --script ~no-such-user/serve")
    assert done.status == CANNOT_TELL and "no-such-user/serve" in done.err


def test_nothing_is_run(check, tmp_path):
    done = check(f'touch ran\nA=$(touch ran)\necho >ran\n{SERVE} --api-key "$(touch ran)hush"\n')
    assert done.status == PASSES and "hush" not in done.out and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "statuses"),
    [
        (SERVE, [PASSES, PASSES, FAILS, PASSES]),
        (STOCK, [FAILS, PASSES, PASSES, PASSES]),
        (f"{STRICT}=1 {SERVE} --use-ray", [FAILS, FAILS, FAILS, FAILS]),
        (f"{SERVE} --use-ray", [FAILS, FAILS, FAILS, PASSES]),
        (f"WAVEFILL_STRICT=1 {SERVE}", [FAILS, FAILS, FAILS, FAILS]),
        (f"WAVEFILL_STRICT=1 {STOCK} --use-ray", [FAILS, FAILS, PASSES, PASSES]),
        (f"{SERVE} --config a.yaml", [CANNOT_TELL, CANNOT_TELL, CANNOT_TELL, PASSES]),
        (f"set -u\n{STOCK} $WAVEFILL_FLAGS", [FAILS, FAILS, FAILS, PASSES]),
    ],
)
def test_the_exit_status_of_each_mode(check, text, statuses):
    modes = [], ["--what-if"], ["--expect-stock"], ["--at-start"]
    assert [check(text, *mode).status for mode in modes] == statuses


@pytest.mark.parametrize("setting", ["RACE=off", "TUNED_DIR=."])
def test_a_start_that_strict_would_allow_is_not_stopped(check, tmp_path, setting):
    (tmp_path / "damaged.json").write_text("{")
    done = check(f"{STRICT}=1 SGLANG_WAVEFILL_{setting} {SERVE}", "--at-start", "--gpu", "gb10")
    assert done.status == 0 and json.loads(done.out)["verdict"] == "fails"


@pytest.mark.parametrize(
    "command",
    [f"{SERVE} --model s3://me:hush@bucket/m", 'vllm serve m -sc \'{"hf_token": "hush"\''],
)
def test_a_value_that_is_in_the_way_is_not_quoted(check, command):
    done = check(command)
    assert done.status == CANNOT_TELL and "hush" not in done.out + done.err


def test_our_own_vllm_image_takes_only_the_arguments(check):
    done = check(f"docker run --gpus all -v $PWD:/m vllm-wavefill /m/model {FLAG}")
    assert done.status == PASSES and json.loads(done.out)["facts"]["arguments"].startswith("/m/")


def test_a_fault_of_the_checks_own_does_not_stop_a_start(check, monkeypatch):
    monkeypatch.setattr(check_module, "read_checkpoint", None)
    done = check(SERVE, "--at-start")
    assert done.status == 0 and "the check itself broke" in done.err


def test_a_unit_gives_its_script_what_systemd_would_and_nothing_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("NONE", "--leaked")
    (serve := tmp_path / "serve").write_text(f'#!/bin/sh\nexec {SERVE} "$@"')
    serve.chmod(0o755)
    (tmp_path / "site.env").write_text("export ARGS=--lost\nNAME=a$b\n")
    (unit := tmp_path / "a@8.service").write_text(
        f'[Service]\nEnvironmentFile={tmp_path}/s*.env\nEnvironment="ARGS=--tp %i" NAME=early\n'
        f'ExecStart={serve} $ARGS $NONE "${{NAME}} $$x" ${{NONE:-1}}\n'
    )
    launch = read_launch([unit], [])
    assert launch.words[-4:] == ["--tp", "8", "a$b $x", "${NONE:-1}"] and launch.folder == "/"
    assert launch.variables.keys() == {"PATH", "ARGS", "NAME"}


def test_drop_ins_apply_by_name_across_systemds_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(unit_module, "SYSTEM_FOLDERS", [tmp_path / "etc", tmp_path / "lib"])
    files = {
        "lib/my-llm.service": f"ExecStart={SERVE}",
        "lib/my-llm.service.d/1.conf": "Environment=A=lib B=1",
        "lib/my-llm.service.d/2.conf": "Environment=HIDDEN=1",
        "etc/my-llm.service.d/2.conf": "Environment=A=etc",
        "lib/my-.service.d/3.conf": "Environment=B=3",
        "etc/service.d/0.conf": "Environment=A=all C=0",
    }
    for name, line in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"[Service]\n{line}\n")
    found = read_launch([tmp_path / "lib/my-llm.service"], []).exported
    assert found == {"PATH": found["PATH"], "A": "etc", "B": "3", "C": "0"}


def test_an_env_file_is_read_as_systemd_reads_it():
    text = "A=80 # web\n\n B = 'x\ny' \n; C=1\nD=\"a\\\"b\\n\" c\\\nd\nexport E=1\nF=it's\r\n"
    assert read_env_file(text, "f") == {
        "A": ("80 # web", "f, line 1"), "B": ("x\ny", "f, line 3"),
        "D": ('a"b\\ncd', "f, line 6"), "F": ("it's", "f, line 9"),
    }  # fmt: skip


RUNAWAYS = {
    "appending": "A=xx\n" + "A+=$A\n" * 60,
    "an array": "A=(x)\n" + 'A+=("${A[@]}")\n' * 60,
    "splitting": 'A="x x"\n' + 'A="$A $A"\n' * 17 + f"{SERVE} $A",
    "nesting": "A=" + "${A:-" * 5_000 + "}" * 5_000,
    "sourcing itself": ". ./file\n. ./file\n",
    "many variables": "".join(f"V{n}=1\nV=1 echo $(date)\n" for n in range(20_000)),
    "a long argument": f"{SERVE} --chat-template {'a-' * 10_000}",
    "many arguments": SERVE + " -a" * 7_000,
    "a unit": f"[Service]\nEnvironment=A={'x' * 20_000}\nExecStart={SERVE} {'${A}' * 10_000}",
    "a long file": "#" * (1 << 20) + "\n",
}


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_gets_a_verdict_within_500_mb(tmp_path, name):
    (tmp_path / "file").write_text(RUNAWAYS[name])
    limited = 'ulimit -v 500000 -t 60; exec "$0" -m sglang_wavefill check --gpu h100 --script file'
    done = subprocess.run(
        ["bash", "-c", limited, sys.executable], cwd=tmp_path, capture_output=True, text=True,
        check=False,
    )  # fmt: skip
    assert done.returncode == (PASSES if name == "a long argument" else CANNOT_TELL), done.stderr
    assert done.stdout.splitlines()[-1].startswith("The check ")
