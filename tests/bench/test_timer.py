"""How a heat spends its replays, with graphs whose times are made up."""

from types import SimpleNamespace

import torch

from sglang_wavefill.bench.timing import Timer


class Graph:
    def __init__(self, *times):
        self.times, self.is_warm = list(times), False

    def replay(self):
        self.is_warm = True


def timed_replay(graph):
    assert graph.is_warm
    ms = graph.times.pop(0)
    return SimpleNamespace(elapsed_time=lambda _: ms), None


def test_a_heat_times_again_only_the_launches_near_the_fastest(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    timer = object.__new__(Timer)
    timer._replay = timed_replay
    lucky, slow, best = Graph(1.0, 1.2, 1.3), Graph(1.5, 0.1, 0.1), Graph(1.25, 1.1, 1.05)
    assert timer._heat_ms(iter([lucky, slow, best])) == [1.2, 1.5, 1.1]
    assert slow.times == [0.1, 0.1]
