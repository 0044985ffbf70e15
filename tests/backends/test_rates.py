from pathlib import Path

import pytest

from potluck.backends import rates
from potluck.backends.registry import open_backend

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
