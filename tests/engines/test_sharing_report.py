"""The counts of shared keys reach the status and the metrics, and not at every step."""

from types import SimpleNamespace

import torch
from prometheus_client import REGISTRY

from sglang_wavefill.engines.common import dense
from sglang_wavefill.engines.common.metrics import Metrics
from sglang_wavefill.engines.common.status import StatusPublisher
from sglang_wavefill.planner.overrides import NO_OVERRIDES


def test_counts_are_published_when_they_are_due(monkeypatch):
    publisher, counts, clock = StatusPublisher(), torch.tensor([100, 25]), iter([50.0, 59.0, 60.0])
    publisher.subscribers.append(Metrics("sharing_test_").update)
    monkeypatch.setattr(dense, "publisher", publisher)
    monkeypatch.setattr(dense, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    decoder = SimpleNamespace(key_counts=counts, overrides=NO_OVERRIDES)
    report, shares = dense.SharingReport(decoder), []
    for _ in range(3):
        report.note_step()
        shares.append(publisher.status.sharing.share_saved)
        counts += torch.tensor([100, 100])
    assert shares == [0.25, 0.25, 0.75]
    gauges = ("sharing_test_keys_listed", "sharing_test_key_reads_saved")
    assert [REGISTRY.get_sample_value(name, {"rank": "0"}) for name in gauges] == [300, 225]
