"""`wavefill ab` against a stand-in whose speeds and answers are known."""

import json

import pytest

from .servers import stand_in


@pytest.mark.full
def test_it_alternates_restarts_and_finds_the_known_ratio(ab):
    server = ab.server("--stock-ms", 150, "--wavefill-ms", 50, "--worker", "plain")
    assert ab.run("--gate", "2", "--requests", 1, "--", *server) == 0, ab.stderr
    assert [start["ours"] for start in ab.starts] == [False, True, True, False] * 2
    assert not ab.survivors and "[8/8] round 4: stock" in ab.stderr

    stock, ours = ab.saved["summary"]["arms"]
    assert ours["overall"]["verdict"] == "faster" and ours["answers"]["verdict"] == "agree"
    assert ours["overall"]["ratio"] == pytest.approx(3, rel=0.2)
    for arm, ms in ((stock, 150), (ours, 50)):
        for row, slots in zip(arm["rows"], (2, 4), strict=True):
            assert (row["concurrency"], row["runs"], row["errors"]) == (slots, 4, 0)
            assert row["tokens_per_s"] == pytest.approx(slots * 1e3 / ms, rel=0.2)
            assert row["request_tokens_per_s"] == pytest.approx(1e3 / ms, rel=0.2)
            assert row["latency_p50_s"] == pytest.approx(5 * ms / 1e3, rel=0.2)
            assert row["itl_p50_ms"] == pytest.approx(ms, rel=0.2)
            assert row["itl_p99_ms"] >= row["itl_p50_ms"] and not row["falls"]
    assert "wavefill against stock: faster" in ab.stdout and "100% of them served" in ab.stdout
    page = (ab.out / "report.html").read_text()
    assert "wavefill against stock: faster" in page and "c4 NSPLIT=2" in page


@pytest.mark.full
def test_a_slower_arm_fails_the_gate_and_only_the_gate(ab):
    with stand_in() as url:
        urls = "--url", f"{url}/stock/20", "--url", f"{url}/wavefill/80"
        assert ab.run(*urls, "--requests", 1, "--json") == 0, ab.stderr
    printed = json.loads(ab.stdout)
    assert printed == ab.saved and printed["summary"]["arms"][1]["overall"]["verdict"] == "slower"
    assert "not restarted" in printed["summary"]["cautions"][0]
    assert ab.run("--load", ab.out, "--gate", "0.99") == 1
    assert "wavefill is under 0.99x at concurrency 2" in ab.stderr


@pytest.mark.full
def test_an_a_a_control_is_inconclusive(ab):
    server = ab.server("--stock-ms", 30, "--paces", 1, 1.5, 1, 1.5, 1.2, 1.3)
    assert ab.run("--control", "--rounds", 3, "--requests", 1, "--gate", "--", *server) == 0
    assert not any(start["ours"] for start in ab.starts) and len(ab.starts) == 6
    again = ab.saved["summary"]["arms"][1]
    assert again["name"] == "stock again"
    assert {row["speed"]["verdict"] for row in again["rows"]} == {"inconclusive"}
    assert "stock again against stock: inconclusive" in ab.stdout


@pytest.mark.full
def test_arms_differ_by_their_variables(ab):
    arms = (
        "--baseline",
        "TARGET_CTAS=256",
        "--arm",
        "target_ctas = 768",
        "--arm",
        "TARGET_CTAS=auto",
    )
    server = ab.server("--wavefill-ms", 40, "--attention-backend", "wavefill")
    assert ab.run(*arms, "--rounds", 1, "--requests", 1, "--", *server) == 0, ab.stderr
    assert [start["target"] for start in ab.starts] == ["256", "768", "auto"]
    assert ab.saved["summary"]["arms"][1]["overall"]["ratio"] == pytest.approx(1 / 3, rel=0.3)
    assert "TARGET_CTAS=768 against TARGET_CTAS=256: inconclusive" in ab.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("given", "stock", "added"),
    [
        (["--attention-backend=wavefill"], [], "--attention-backend"),
        (
            ["--attention-backend", "fa3"],
            ["--attention-backend", "fa3"],
            "--decode-attention-backend",
        ),
    ],
)
def test_only_decode_differs_between_the_arms(ab, given, stock, added):
    assert ab.run("--rounds", 1, "--no-answers", "--", *ab.server(*given)) == 0, ab.stderr
    assert [start["words"][4:] for start in ab.starts] == [stock, [*stock, added, "wavefill"]]
    assert "Answers of wavefill are untested" in ab.stdout


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("flat", "Answers of wavefill are untested: even unrelated ones would pass"),
        ("falls", "Throughput of wavefill falls by"),
        ("errors", "had failed requests, so it gets no verdict. The first: the answer is not"),
    ],
)
def test_what_is_wrong_with_an_arm_is_said(ab, fault, said):
    with stand_in("--fault", fault) as url:
        urls = "--url", f"{url}/stock/10", "--url", f"{url}/wavefill/10"
        assert ab.run(*urls, "--rounds", 1, "--requests", 3, "--gate") == 1
    assert said in ab.stdout, ab.stdout + ab.stderr
    assert ("answers are untested" in ab.stderr) == (fault == "flat")


@pytest.mark.full(sample=1)
@pytest.mark.parametrize("fault", ["wrong", "garbage", "unrelated", "nan"])
def test_wrong_answers_fail_without_the_gate(ab, fault):
    with stand_in("--fault", fault) as url:
        assert ab.run("--url", f"{url}/stock/1", "--url", f"{url}/wavefill/1", "--rounds", 1) == 1
    assert "Answers of wavefill differ" in ab.stdout and "wavefill's answers differ" in ab.stderr
    assert ab.stdout.endswith("but its answers differ\n")


@pytest.mark.full
def test_load_may_go_to_a_router_while_the_decode_server_restarts(ab):
    with stand_in() as router:
        assert ab.run("--url", router, "--rounds", 1, "--", *ab.server()) == 0, ab.stderr
    assert [start["ours"] for start in ab.starts] == [False, True]
    assert f"127.0.0.1:{ab.port} shows no sign of the load" in ab.stdout  # This router kept it all.


@pytest.mark.full
def test_a_script_is_read_for_its_port_and_switched_by_a_variable(ab, tmp_path):
    script = tmp_path / "serve.sh"
    launcher = tmp_path / "sglang"
    launcher.write_text(f'#!/bin/sh\nshift\nexec {" ".join(ab.server()[:2])} "$@"\n')
    launcher.chmod(0o755)
    flags = f"--record {ab.record} --api-key $KEY $WAVEFILL_FLAGS"
    script.write_text(f"PORT={ab.port}\nKEY=hunter2\nexec {launcher} serve --port $PORT {flags}\n")
    assert ab.run("--rounds", 1, "--", "sh", script) == 0, ab.stderr
    assert [start["ours"] for start in ab.starts] == [False, True]


@pytest.mark.full
def test_fresh_prompts_miss_the_cache_and_a_file_is_sent_as_it_is(ab, tmp_path):
    with stand_in() as url:
        urls = "--url", f"{url}/stock/1", "--url", f"{url}/wavefill/1"
        assert ab.run(*urls, "--rounds", 2, "--fresh-prompts", "--prompts", "Uneven") == 0
    assert "uneven prompts of 16 tokens on average, 0% of them served" in ab.stdout


@pytest.mark.full
def test_a_decode_server_needs_its_router_unless_its_transfer_is_fake(ab):
    server = ab.server("--disaggregation-mode", "decode")
    assert ab.run("--", *server) == 1 and "Give its router as --url" in ab.stderr
    assert ab.run("--rounds", 1, "--", *server, "--disaggregation-transfer-backend", "fake") == 0
    assert "its KV transfer is fake" in ab.stdout and "are untested" in ab.stdout
