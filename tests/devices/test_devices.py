from types import SimpleNamespace

import pytest
import torch

import potluck
from potluck.compiler.planning.machine import capacities
from potluck.devices.listing import resolve_devices
from potluck.devices.vulkan import adapters
from potluck.devices.vulkan.adapters import Adapter


@pytest.fixture
def machine(monkeypatch):
    """Pretend to have CUDA cards, given as (cores, uuid), and Vulkan devices, as (type, uuid)."""

    def pretend(cuda=(), vulkan=()):
        cards = [
            SimpleNamespace(
                multi_processor_count=cores,
                total_memory=1,
                uuid=SimpleNamespace(bytes=uuid),
                pci_domain_id=0,
                pci_bus_id=i,
                pci_device_id=0,
            )
            for i, (cores, uuid) in enumerate(cuda)
        ]
        found = [Adapter(0, "card", kind, "driver", uuid) for kind, uuid in vulkan]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(adapters, "instance", lambda: SimpleNamespace(adapters=found))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return pretend


def test_auto_takes_each_card_once_best_first_and_no_software_driver(machine):
    vulkan = [("discrete", b"a"), ("discrete", b"c"), ("discrete", b"c"), ("software", b"d")]
    machine(cuda=[(10, b"a"), (80, b"b")], vulkan=vulkan)
    assert resolve_devices("auto", vulkan=True) == ["cuda:1", "cuda:0", "vulkan:1"]
    assert resolve_devices("auto") == ["cuda:1", "cuda:0"]
    assert resolve_devices(4, vulkan=True) == ["cuda:1", "cuda:0", "vulkan:1", "cuda:1"]


def test_a_card_with_two_names_is_promised_its_memory_once(machine, monkeypatch):
    machine(
        cuda=[(10, b"a"), (10, b"b")], vulkan=[("discrete", b"b"), ("discrete", b"c"), ("discrete", b"c")]
    )
    monkeypatch.setattr("potluck.compiler.planning.machine._capacity", lambda device: 12)
    devices = ["cuda:0", "cuda:1", "vulkan:0", "vulkan:1", "vulkan:2"]
    assert capacities(devices, [None] * 5) == [12, 6, 6, 6, 6]
    assert capacities(devices, [None, 10, None, None, 1]) == [12, 10, 2, 11, 1]


def test_with_no_gpu_a_count_gives_cpu_workers_but_a_software_driver_can_be_named(machine):
    machine(vulkan=[("software", b"d")])
    assert resolve_devices("auto", vulkan=True) == ["cpu"]
    assert resolve_devices("2", vulkan=True) == ["cpu", "cpu"]
    assert resolve_devices(" Vulkan, cpu:0,vulkan:0") == ["vulkan:0", "cpu", "vulkan:0"]


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ("cuda:2", potluck.Error, "this machine has cuda:0, vulkan:0 and cpu"),
        ("vulkan:1", potluck.Error, "this machine has vulkan:0"),
        ("gpu", ValueError, "not a device"),
        ("cpu,", ValueError, "not a device"),
        ([], ValueError, "empty"),
        (0, ValueError, "1 or more"),
        ([0], TypeError, "an id"),
        (True, TypeError, "a count"),
    ],
)
def test_a_wrong_request_says_what_there_is(machine, asked, error, message):
    machine(cuda=[(10, b"a")], vulkan=[("discrete", b"a")])
    with pytest.raises(error, match=message):
        resolve_devices(asked)
