"""Whatever goes wrong, `wavefill ab` says what, keeps what it measured and leaves no process."""

import signal
import socket

import pytest

from sglang_wavefill.bench.ab import process
from sglang_wavefill.bench.ab.arms import parse_arm
from sglang_wavefill.bench.ab.hosts import Urls
from sglang_wavefill.serving.command import Switched

from .servers import stand_in, wait_for


def points(ab):
    return [(run["arm"], len(run["points"])) for run in ab.saved["runs"]]


def is_hanging(ab):
    log = ab.out / "logs/round-1-wavefill.log"
    return log.exists() and "hanging" in log.read_text()


def test_a_crash_under_load(ab):
    server = ab.server("--fault", "crash", "--fault-after", 4, "--worker", "plain")
    assert ab.run("--", *server, "--api-key", "hunter2") == 1
    assert "wavefill, round 1: the server exited with status 3" in ab.stderr
    assert "illegal memory access" in ab.stderr and "Stopped early" in ab.stdout
    assert points(ab) == [("stock", 2), ("wavefill", 1)] and not ab.survivors
    assert not any("hunter2" in file.read_text() for file in ab.out.glob("*.*"))


def test_a_server_that_dies_as_it_starts(ab):
    assert ab.run("--", *ab.server("--fault", "dead", "--worker", "plain")) == 1
    assert "STRICT forbids keeping stock" in ab.stderr
    assert points(ab) == [("stock", 2)] and not ab.survivors


def test_a_server_that_is_never_ready(ab):
    assert ab.run("--start-timeout", 1, "--", *ab.server("--fault", "slow-start")) == 1
    assert "stock, round 1: not ready after 1 s" in ab.stderr and not ab.survivors


def test_a_server_that_hangs(ab):
    assert ab.run("--timeout", 5, "--", *ab.server("--fault", "hang")) == 1
    assert "sent nothing for 5 s" in ab.stderr and not ab.survivors


def test_a_busy_port(ab):
    with socket.create_server(("127.0.0.1", ab.port)):
        assert ab.run("--", *ab.server()) == 1
    assert f"port {ab.port} on 127.0.0.1 is busy" in ab.stderr and not ab.starts


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption(ab, number):
    server = ab.server("--fault", "hang", "--fault-after", 4, "--worker", "plain")
    running = ab.start("--", *server)
    wait_for(lambda: is_hanging(ab))
    running.send_signal(number)
    assert ab.finish(running) == 130 and not ab.survivors
    assert points(ab) == [("stock", 2), ("wavefill", 1)]
    assert "Stopped early: it was interrupted" in (ab.out / "report.html").read_text()


def test_under_nohup_a_lost_terminal_does_not_stop_it(ab):
    running = ab.start("--rounds", 1, "--", *ab.server(), under=["nohup"])
    wait_for(lambda: ab.starts)
    running.send_signal(signal.SIGHUP)
    assert ab.finish(running) == 0 and points(ab) == [("stock", 2), ("wavefill", 2)]


def test_even_kill_9_keeps_the_results_and_stops_the_server(ab):
    running = ab.start("--", *ab.server("--fault", "hang"))
    wait_for(lambda: is_hanging(ab))
    running.kill()
    ab.finish(running)
    wait_for(lambda: not ab.survivors)
    assert points(ab) == [("stock", 2)] and "killed" in ab.saved["stopped"]


def test_a_worker_that_ignores_sigterm_is_killed(ab, monkeypatch):
    monkeypatch.setattr(process, "GRACE_S", 0.2)
    url = f"http://127.0.0.1:{ab.port}"
    command = Switched(ab.server("--worker", "stubborn"), [])
    host = process.ServeCommand({"stock": command}, Urls(url, url), ab.out)
    with host.serving(parse_arm("stock"), 1):
        wait_for(lambda: len(ab.survivors) == 2)
    assert not ab.survivors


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


def test_a_point_does_not_count_if_the_server_fell_back_during_it(ab):
    assert ab.run("--", *ab.server("--fault", "fallback", "--fault-after", 6)) == 1
    assert "rank 1 is stock: a decode call cannot be served" in ab.stderr
    assert points(ab) == [("stock", 2), ("wavefill", 1)]


def test_two_stock_servers_are_compared_only_as_a_control(ab, tmp_path):
    with stand_in() as url:
        urls = "--url", url, "--url", url, "--rounds", 1
        assert ab.run(*urls) == 1 and "give --control" in ab.stderr
        assert ab.run(*urls, "--control", "--out", tmp_path / "control") == 0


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


def test_a_server_that_wants_a_key(ab, monkeypatch):
    with stand_in("--api-key", "k") as url:
        words = "--url", url, "--url", url, "--rounds", 1, "--control"
        assert ab.run(*words) == 1 and "Set WAVEFILL_API_KEY" in ab.stderr
        monkeypatch.setenv("WAVEFILL_API_KEY", "k")
        assert ab.run(*words) == 0
        assert ab.run(*words) == 2 and "already holds results" in ab.stderr
