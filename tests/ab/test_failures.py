"""Whatever goes wrong, `wavefill ab` says what, keeps what it measured and leaves no process."""

import json
import os
import shlex
import signal
import socket

import psutil
import pytest

from .servers import stand_in, wait_for


def points(ab):
    return [(run["arm"], len(run["points"])) for run in ab.saved["runs"]]


def is_hanging(ab):
    log = ab.out / "logs/round-1-wavefill.log"
    return log.exists() and "hanging" in log.read_text()


@pytest.mark.full
def test_a_crash_under_load(ab):
    server = ab.server("--fault", "crash", "--fault-after", 4, "--worker", "plain")
    assert ab.run("--", *server) == 1
    assert "wavefill, round 1: the server exited with status 3" in ab.stderr
    assert "(RuntimeError); its log is" in ab.stderr and "Stopped early" in ab.stdout
    assert points(ab) == [("stock", 2), ("wavefill", 1)] and not ab.survivors


def test_a_server_that_dies_as_it_starts(ab):
    assert ab.run("--", *ab.server("--fault", "dead", "--worker", "plain")) == 1
    assert "STRICT forbids keeping stock" in ab.stderr
    assert points(ab) == [("stock", 2)] and not ab.survivors


@pytest.mark.full
def test_a_server_that_is_never_ready(ab):
    assert ab.run("--start-timeout", 1, "--", *ab.server("--fault", "slow-start")) == 1
    assert "stock, round 1: not ready after 1 s" in ab.stderr and not ab.survivors


@pytest.mark.full
def test_a_server_that_hangs(ab):
    assert ab.run("--timeout", 5, "--", *ab.server("--fault", "hang")) == 1
    assert "sent nothing for 5 s" in ab.stderr and not ab.survivors


def test_a_busy_port(ab):
    with socket.create_server(("127.0.0.1", ab.port)):
        assert ab.run("--", *ab.server()) == 1
    assert f"port {ab.port} on 127.0.0.1 is busy" in ab.stderr and not ab.starts


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption(ab, number):
    server = ab.server("--fault", "hang", "--fault-after", 4, "--worker", "plain")
    running = ab.start("--", *server)
    wait_for(lambda: is_hanging(ab))
    running.send_signal(number)
    assert ab.finish(running) == 130 and not ab.survivors
    assert points(ab) == [("stock", 2), ("wavefill", 1)]
    assert "Stopped early: it was interrupted" in (ab.out / "report.html").read_text()


@pytest.mark.full
def test_under_nohup_a_lost_terminal_does_not_stop_it(ab):
    running = ab.start("--rounds", 1, "--", *ab.server(), under=["nohup"])
    wait_for(lambda: ab.starts)
    running.send_signal(signal.SIGHUP)
    assert ab.finish(running) == 0 and points(ab) == [("stock", 2), ("wavefill", 2)]


@pytest.mark.full
@pytest.mark.parametrize(
    "line", ['exec {} "$@"', '{} "$@" 2>&1 | cat', 'setsid -f {} "$@"; sleep 600']
)
def test_even_kill_9_keeps_the_results_and_stops_the_server(ab, tmp_path, line):
    server = ab.server("--fault", "hang", "--worker", "plain")
    (script := tmp_path / "serve.sh").write_text(line.format(shlex.join(server)))
    running = ab.start("--url", f"127.0.0.1:{ab.port}", "--", "sh", script, under=["setsid"])
    wait_for(lambda: is_hanging(ab))
    assert len(ab.survivors) == 2
    os.killpg(running.pid, signal.SIGKILL)
    ab.finish(running)
    wait_for(lambda: not ab.survivors)
    assert points(ab) == [("stock", 2)] and "killed" in ab.saved["stopped"]


@pytest.mark.full
def test_a_killed_supervisor_leaves_no_server_either(ab):
    running = ab.start("--", *ab.server("--fault", "hang", "--worker", "plain"))
    wait_for(lambda: is_hanging(ab))
    (supervisor,) = psutil.Process(running.pid).children()
    supervisor.kill()
    assert ab.finish(running) == 1 and "killed by signal 9" in ab.stderr and not ab.survivors


@pytest.mark.full
def test_a_worker_that_ignores_sigterm_is_killed(ab):
    assert ab.run("--rounds", 1, "--", *ab.server("--worker", "stubborn")) == 0
    assert len(ab.starts) == 2 and not ab.survivors


def test_a_command_that_cannot_be_run(ab):
    assert ab.run("--url", f"127.0.0.1:{ab.port}", "--", "KEY=hunter2", "vllm") == 2
    assert "cannot run KEY: No such file" in ab.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "number", "errors"),
    [
        ("status", 1, 0),
        ("status", 5, 0),
        ("warm-up", 1, 0),
        ("warm-up", 3, 0),
        ("timed", 1, 1),
        ("steps", 3, 0),
    ],
)
def test_one_503_loses_nothing(ab, kind, number, errors):
    with stand_in("--refuse", kind, number) as url:
        urls = "--url", f"{url}/stock/1", "--url", f"{url}/wavefill/1"
        assert ab.run(*urls, "--rounds", 1, "--concurrency", 1, "--requests", 1) == 0, ab.stderr
    assert "answered 503" in (ab.out / "logs/requests.log").read_text()
    ours = ab.saved["summary"]["arms"][1]
    assert ours["answers"]["verdict"] == "agree" and ours["rows"][0]["errors"] == errors


@pytest.mark.full
def test_answers_that_are_always_refused_are_untested_and_the_runs_go_on(ab):
    with stand_in("--refuse", "steps", "all") as url:
        urls = "--url", f"{url}/stock/1", "--url", f"{url}/wavefill/1"
        assert ab.run(*urls, "--rounds", 2, "--gate", "0.1") == 1
    assert len(points(ab)) == 4 and "its answers could not be compared" in ab.stdout
    assert "wavefill's answers are untested" in ab.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("full", "named"),
    [(".results.json", "results.json"), ("report.html", "report.html"), ("c.svg", "c.svg")],
)
def test_a_full_disk_loses_nothing(ab, full, named):
    ab.out.mkdir()
    (ab.out / full).symlink_to("/dev/full")
    assert ab.run("--rounds", 1, "--chart", ab.out / "c.svg", "--", *ab.server()) == 2
    assert f"cannot write {ab.out / named}: No space left" in ab.stderr.splitlines()[-1]
    assert "wavefill against stock" in ab.stdout
    kept = json.loads(ab.stdout.splitlines()[-1]) if named == "results.json" else ab.saved
    assert len(kept["runs"]) == 2 and not kept["stopped"]
    assert all((ab.out / name).stat().st_size for name in {"report.html", "c.svg"} - {named})


@pytest.mark.full
def test_a_log_that_cannot_be_made_keeps_the_earlier_runs(ab):
    (ab.out / "logs/round-1-wavefill.log").mkdir(parents=True)
    assert ab.run("--", *ab.server()) == 2 and "round-1-wavefill.log" in ab.stderr
    assert points(ab) == [("stock", 2)] and "Stopped early" in ab.stdout


@pytest.mark.full
def test_a_low_limit_on_open_files_is_raised_or_named_at_once(ab):
    words = "--rounds", 1, "--concurrency", 100, "--", *ab.server("--stock-ms", 50)
    assert ab.finish(ab.start(*words, under=["prlimit", "--nofile=64:64"])) == 2
    assert "`ulimit -Hn` is 64" in ab.stderr and not ab.starts
    assert ab.finish(ab.start(*words, under=["prlimit", "--nofile=64:"])) == 0
    assert [run["points"][0]["errors"] for run in ab.saved["runs"]] == [0, 0]


@pytest.mark.full(sample=1)
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("unloaded", "it reports no wavefill status"),
        ("silent", "rank 1 is silent"),
        ("routed", "routes every layer to stock"),
        ("routed-here", "every layer is routed to stock at these concurrencies"),
        ("idle", "a prefill server does not decode"),
        ("router", "If that is a router"),
    ],
)
def test_an_arm_that_is_not_wavefill_is_refused(ab, fault, said):
    with stand_in("--fault", fault) as url:
        assert ab.run("--url", f"{url}/stock/1", "--url", f"{url}/wavefill/1") == 1
    assert said in ab.stderr and points(ab) == [("stock", 2)]


@pytest.mark.full
def test_a_point_does_not_count_if_the_server_fell_back_during_it(ab):
    assert ab.run("--", *ab.server("--fault", "fallback", "--fault-after", 6)) == 1
    assert "rank 1 is stock: a decode call cannot be served" in ab.stderr
    assert points(ab) == [("stock", 2), ("wavefill", 1)]


@pytest.mark.full
def test_two_stock_servers_are_compared_only_as_a_control(ab, tmp_path):
    with stand_in() as url:
        urls = "--url", url, "--url", url, "--rounds", 1
        assert ab.run(*urls) == 1 and "give --control" in ab.stderr
        assert ab.run(*urls, "--control", "--out", tmp_path / "control") == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("fixed", "said"),
    [
        ("exec {} --attention-backend wavefill", "it should be stock"),
        ("exec {}", "must pass"),
        ('SGLANG_WAVEFILL_TARGET_CTAS=512 exec {} "$@"', "TARGET_CTAS=512, so the variable was"),
        ("{} &", "a script must keep it in the foreground"),
    ],
)
def test_a_script_that_does_not_switch_is_found_out(ab, tmp_path, fixed, said):
    script = tmp_path / "serve.sh"
    script.write_text(fixed.format(" ".join(ab.server())))
    options = "--url", f"127.0.0.1:{ab.port}", "--arm", "TARGET_CTAS=256"
    assert ab.run(*options, "--", "sh", script) == 1
    assert said in ab.stderr and not ab.survivors


@pytest.mark.full
def test_a_server_that_wants_a_key(ab, monkeypatch):
    with stand_in("--api-key", "k") as url:
        words = "--url", url, "--url", url, "--rounds", 1, "--control"
        assert ab.run(*words) == 1 and "Set WAVEFILL_API_KEY" in ab.stderr
        monkeypatch.setenv("WAVEFILL_API_KEY", "k")
        assert ab.run(*words) == 0
        assert ab.run(*words) == 2 and "already holds results" in ab.stderr
