"""The server benchmark's saved file, against servers that only report rates."""

import gzip
import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/server_bench")


def test_v4_throughput_keeps_its_keys_and_profiles_each_fall(monkeypatch, tmp_path):
    import throughput

    def server(*_, ours, **__):
        return nullcontext(
            SimpleNamespace(
                ours=ours,
                flags="",
                wait_until_ready=list,
                generate=lambda *_: None,
                lines=lambda _: [],
            )
        )

    def rates(server, inputs):
        return [(1 + server.ours) * (1 if len(inputs) == 136 else len(inputs))]

    monkeypatch.setattr(throughput, "Server", server)
    monkeypatch.setattr(throughput, "rates", rates)
    monkeypatch.setattr(throughput, "provenance", lambda _: {})
    monkeypatch.setattr(throughput, "profile_step", lambda _, inputs: len(inputs))
    monkeypatch.setattr(sys, "argv", f"x --heads 16 --work . --save {tmp_path}/out.json".split())
    throughput.main()
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["rows"][0]["tokens_per_second"] == {"dsv4": [48, 48], "wavefill": [96, 96]}
    assert saved["profiles"] == {"128": 128, "136": 136}


def test_a_profile_counts_only_whole_replays(tmp_path):
    from step_profile import summarise_trace

    kernels = [(1, "b", 0, 9), (2, "a", 10, 2), (2, "b", 11, 4), (3, "a", 20, 4), (3, "b", 21, 4)]
    events = [
        {"cat": "kernel", "args": {"correlation": launch}, "name": name, "ts": start, "dur": us}
        for launch, name, start, us in kernels
    ]
    trace = tmp_path / "trace.json.gz"
    trace.write_bytes(gzip.compress(json.dumps({"traceEvents": [*events, {"ph": "M"}]}).encode()))
    assert summarise_trace(trace) == {"step_us": 5, "kernel_us": {"b": 4, "a": 3}}
