from types import SimpleNamespace

import pytest
import torch

import potluck
from potluck.devices import listing
from potluck.devices.capacities import capacities
from potluck.devices.listing import resolve_devices
from potluck.devices.vulkan import adapters
from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.quirks import AMD, NVIDIA, Quirks
from potluck.training.planning.limits import shared_limit


@pytest.fixture
def machine(monkeypatch):
    """Pretend to have CUDA cards, given as (cores, uuid), and Vulkan devices, as (type, uuid, fields)."""

    def pretend(cuda=(), vulkan=()):
        cards = [
            SimpleNamespace(
                multi_processor_count=cores,
                total_memory=1,
                major=8,
                minor=6,
                gcnArchName="gfx1030",
                is_integrated=False,
                uuid=SimpleNamespace(bytes=uuid),
                pci_domain_id=0,
                pci_bus_id=i,
                pci_device_id=0,
            )
            for i, (cores, uuid) in enumerate(cuda)
        ]
        found = [Adapter(0, "card", kind, "driver", uuid, **dict(*more)) for kind, uuid, *more in vulkan]
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(adapters, "instance", lambda: SimpleNamespace(adapters=found))
        monkeypatch.setattr(
            torch.cuda, "get_arch_list", lambda: ["gfx1030" if torch.version.hip else "sm_80"]
        )
        for name in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
        return cards

    return pretend


def test_auto_takes_each_card_once_best_first_and_no_software_driver(machine):
    vulkan = [("discrete", b"a"), ("discrete", b"c"), ("discrete", b"c"), ("software", b"d")]
    machine(cuda=[(10, b"a"), (80, b"b")], vulkan=vulkan)
    assert resolve_devices("auto", vulkan=True) == ["cuda:1", "cuda:0", "vulkan:1"]
    assert resolve_devices("auto") == ["cuda:1", "cuda:0"]
    assert resolve_devices(4, vulkan=True) == ["cuda:1", "cuda:0", "vulkan:1", "cuda:1"]


def test_auto_takes_an_integrated_gpu_only_if_it_beats_the_cpu_and_there_is_no_card(machine):
    machine(vulkan=[("integrated", b"a", {"quirks": Quirks(slower_than_cpu=True)})])
    assert resolve_devices("auto", vulkan=True) == ["cpu"]
    machine(vulkan=[("integrated", b"a")])
    assert resolve_devices("auto", vulkan=True) == ["vulkan:0"]
    machine(cuda=[(10, b"b")], vulkan=[("discrete", b"b"), ("integrated", b"a")])
    assert resolve_devices("auto", vulkan=True) == ["cuda:0"]


def test_a_card_that_torch_has_no_kernels_for_goes_by_vulkan(machine, monkeypatch):
    nvidia = [("discrete", uuid, {"vendor": NVIDIA}) for uuid in (b"a", b"b", b"hidden")]
    machine(cuda=[(20, b"a"), (10, b"b")], vulkan=nvidia)[0].major = 6
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.warns(UserWarning, match="leaves out cuda:0: .* no kernels for its sm_66"):
        assert resolve_devices("auto", vulkan=True) == ["cuda:1", "vulkan:0"]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({}, ["vulkan:0", "vulkan:1"]),
        ({"HIP": "0"}, ["vulkan:1"]),
        ({"HIP": ""}, ["cpu"]),
        ({"HIP": "-1"}, ["cpu"]),
        ({"ROCR": "1", "HIP": "0"}, ["vulkan:0"]),
    ],
)
def test_amd_cards_that_the_environment_hides_are_left_alone(machine, monkeypatch, masks, expected):
    cards = [("discrete", uuid, {"vendor": AMD, "slot": (0, bus, 0)}) for uuid, bus in [(b"a", 7), (b"b", 3)]]
    machine(vulkan=cards)
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert resolve_devices("auto", vulkan=True) == expected
    machine(cuda=[(10, b"a")], vulkan=cards)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    assert resolve_devices("auto", vulkan=True) == ["cuda:0"]


@pytest.mark.parametrize(("heaps", "alone", "beside_the_cpu"), [(12, 10, 8), (112, 106, 104)])
def test_memory_that_an_integrated_gpu_shares_with_the_host_counts_once(
    machine, monkeypatch, heaps, alone, beside_the_cpu
):
    machine(vulkan=[("integrated", b"a")])
    monkeypatch.setattr(adapters, "memory", lambda _: (heaps, heaps))
    monkeypatch.setattr(listing, "_cpu", lambda: potluck.Device("cpu", "cpu", "", 16, 10))
    monkeypatch.setattr("potluck.devices.capacities.total_memory", lambda: 16)
    assert capacities(["vulkan:0"], [None]) == [alone]
    assert capacities(["vulkan:0", "cpu"], [None, None]) == [beside_the_cpu, 8]


def test_a_card_with_two_names_is_promised_its_memory_once(machine, monkeypatch):
    machine(
        cuda=[(10, b"a"), (10, b"b")], vulkan=[("discrete", b"b"), ("discrete", b"c"), ("discrete", b"c")]
    )
    monkeypatch.setattr("potluck.devices.capacities.free_bytes", lambda device: 12)
    devices = ["cuda:0", "cuda:1", "vulkan:0", "vulkan:1", "vulkan:2"]
    assert capacities(devices, [None] * 5) == [12, 6, 6, 6, 6]
    assert capacities(devices, [None, 10, None, None, 1]) == [12, 10, 2, 11, 1]


def test_stages_that_share_a_memory_are_promised_it_once(machine, monkeypatch):
    machine(cuda=[(10, b"a")], vulkan=[("discrete", b"a"), ("discrete", b"b"), ("integrated", b"c")])
    for module in ("devices.capacities", "training.planning.limits"):
        monkeypatch.setattr(f"potluck.{module}.free_bytes", lambda device: 200)
    monkeypatch.setattr("potluck.devices.capacities.set_aside", lambda device: 0)
    devices = ["cuda:0", "vulkan:0", "vulkan:1", "vulkan:2", "cpu"]
    for given, expected in [(None, [95, 95, 190, 95, 95]), (160, [160, 38, 190, 95, 95])]:
        stages = list(zip(devices, [given, None, None, None, None], strict=True))
        assert [shared_limit(*stage, stages) for stage in stages] == expected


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
