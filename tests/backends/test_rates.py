from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from potluck.backends import rates
from potluck.backends.interface import InTurn
from potluck.backends.registry import open_backend
from potluck.backends.torch.cpu import CpuBackend

STORED = Path(__file__).with_name("rates-v1.json")


def test_version_1_still_opens():
    assert rates.read_rates(STORED) == rates.Rates(1e11, 2e11, 2e10, 1e10, 5e-6, 5e-5)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"version": 1', '"version": 2'), ("2e11", "0"), ("2e11", '"fast"'), ("}}", ""), ("launch", "x")],
)
def test_a_damaged_or_newer_file_counts_as_none(old, new, tmp_path):
    (tmp_path / "rates.json").write_text(STORED.read_text().replace(old, new))
    assert rates.read_rates(tmp_path / "rates.json") is None


def test_a_device_is_measured_once_and_then_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured = rates.rates_of(open_backend("cpu"))
    assert measured.flops > 1e7
    monkeypatch.setattr(rates, "measure", None)
    assert rates.rates_of(open_backend("cpu")) == measured
    assert len(list(tmp_path.glob("potluck/rates/cpu-*.json"))) == 1


def test_a_file_without_the_links_rate_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(rates, "measure", lambda device: rates.Rates(*range(1, 8)))
    path = rates.rates_path(backend := open_backend("cpu"))
    path.parent.mkdir(parents=True)
    path.write_text(STORED.read_text())
    assert rates.rates_of(backend).link == rates.read_rates(path).link == 7


class DrowsyCard(CpuBackend):
    """A run takes 6 ms, or 1 ms after 0.3 s of runs that were queued together. Its time is made up."""

    lowers_clock = True
    now = busy = queued = 0

    def bind(self, *_):
        return InTurn([self])

    def __call__(self):
        self.queued += 1

    def synchronize(self):
        seconds = self.queued * (0.001 if self.busy > 0.3 else 0.006)
        self.now, self.busy, self.queued = self.now + seconds, self.busy + seconds * (self.queued > 1), 0


@pytest.mark.parametrize(("wakes", "seconds"), [(True, 0.001), (False, 0.006)])
def test_a_card_that_lowers_its_clock_is_timed_at_its_full_one(wakes, seconds, monkeypatch):
    card = DrowsyCard()
    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=lambda: card.now))
    assert rates.seconds_of(card, rates.product(4, torch.float32), wakes) == pytest.approx(seconds)
