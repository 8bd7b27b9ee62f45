"""The search for escaped work, on a simulated card whose host is slow and erratic."""

import random
from types import SimpleNamespace

import pytest
import torch

from rooftop import probes
from rooftop.probes import harness, timing


class SimulatedCard:
    """Keeps the time at which each stream's queue ends. A hold lasts for a second."""

    device = SimpleNamespace(index=0)
    l2_bytes = 0

    def __init__(self, cuda_version):
        self.cuda_version, self.now, self._chance = cuda_version, 0.0, random.Random(0)
        self._ends = {"current": 0.0, "side": 0.0}

    def launch(self, seconds, stream="current"):
        self._ends[stream] = max(self._ends[stream], self.now) + seconds
        self.now += 20e-6

    def wait_until(self, time, stream="current"):
        self.launch(max(0, time - max(self._ends[stream], self.now)), stream)

    def join(self):
        self.wait_until(self._ends["side"])

    def sleep(self, seconds):
        self.now += seconds

    def synchronize(self):
        self.now = max(self.now, *self._ends.values()) + self._chance.uniform(0, 60e-6)

    def kernel(self, source, name):
        return SimpleNamespace(launch=lambda *_: self.launch(1 if name == "hold" else 1e-6))

    def host_memory(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def event(self, enable_timing=False):
        event = SimpleNamespace(time=None)
        event.record = lambda: setattr(event, "time", max(self._ends["current"], self.now))
        event.wait = lambda: self.wait_until(event.time)
        event.elapsed_time = lambda end: 1e3 * (end.time - event.time)
        event.cuda_event = event
        return event

    def call(self, function, context, event):
        assert self.cuda_version >= (12, 5)
        if function == "cuCtxRecordEvent":
            event.time = max(self._ends.values()) + 30e-6
        else:
            for stream in self._ends:
                self.wait_until(event.time, stream)


@pytest.fixture(params=[(13, 0), (12, 4)], ids=["new driver", "old driver"])
def card(request, monkeypatch):
    card = SimulatedCard(request.param)
    monkeypatch.setattr(torch.cuda, "Event", card.event)
    monkeypatch.setattr(torch.cuda, "synchronize", card.synchronize)
    monkeypatch.setattr(harness, "perf_counter", lambda: card.now)
    monkeypatch.setattr(harness, "driver", SimpleNamespace(call=card.call, primary_context=int))
    monkeypatch.setattr(timing, "current_card", lambda: card)
    monkeypatch.setattr(timing, "harness_of", harness.Harness)
    monkeypatch.setattr(timing, "_impossibilities", lambda *_: [])
    return card


@pytest.mark.parametrize("joined", [False, True])
def test_escaped_work_is_seen_even_if_it_ends_before_the_call(card, joined):
    seconds = 40e-6 if card.cuda_version >= (12, 5) else 1e-3

    def hidden():
        card.launch(seconds, "side")
        card.launch(1e-6)
        if joined:
            card.join()

    with pytest.warns(probes.TimingWarning, match="escapes to a side stream"):
        assert probes.time(hidden, cold=False).median == pytest.approx(seconds, rel=0.25)


def test_a_slow_host_is_not_taken_for_escaped_work(card):
    with pytest.warns(probes.TimingWarning, match="launches no GPU work"):
        probes.time(lambda: card.sleep(1e-3), cold=False)
    with pytest.warns(probes.TimingWarning, match="host's pace"):
        taken = probes.time(lambda: (card.sleep(1e-3), card.launch(20e-6)), cold=False)
    assert taken.median == pytest.approx(20e-6)
