"""Which GPUs "auto" takes: each card once, by the best driver that can run it."""

import os
import re
import warnings
from typing import Any

import torch

from potluck.devices.vulkan import adapters
from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.quirks import AMD, NVIDIA

_ROCM_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")  # Each counts among what the one before left.


def best_gpus(vulkan: bool) -> list[str]:
    """The best first. An integrated GPU beside a card is left out, since it would only hold the card back."""
    cards = {f"cuda:{i}": torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())}
    ranked = sorted(
        cards, key=lambda d: (cards[d].multi_processor_count, cards[d].total_memory), reverse=True
    )
    built_for = torch.cuda.get_arch_list() if cards else []
    chosen = [device for device in ranked if runs(architecture(cards[device]), built_for)]
    for device in (device for device in cards if device not in chosen):
        warnings.warn(
            f'"auto" leaves out {device}: torch {torch.__version__} has no kernels for its '
            f"{architecture(cards[device])}. The card can still run through Vulkan, or with a build of torch "
            "that has them.",
            stacklevel=2,
        )
    if vulkan:
        chosen += _vulkan_only(chosen, list(cards))
    return [device for device in chosen if not is_integrated(device)] or chosen


def architecture(card: Any) -> str:
    """Of torch's properties of a card."""
    return card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"


def runs(card: str, built_for: list[str]) -> bool:
    """Whether a build of torch can run a card, given the card's architecture and the build's list of them.

    >>> runs("sm_89", ["sm_86"]), runs("sm_61", ["sm_75", "compute_120"]), runs("gfx1031", ["gfx1030"])
    (True, False, False)
    """

    def covers(built: str) -> bool:
        if built.endswith("-generic"):
            return card.startswith(built.removesuffix("generic").replace("-", ""))
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)[af]?", built)):
            return built.partition(":")[0] == card.partition(":")[0]
        own, least = int(card.removeprefix("sm_")), int(match[2])
        # Machine code runs on later cards of its generation, and the driver compiles PTX for any later one.
        return own >= least and (match[1] == "compute" or own // 10 == least // 10)

    return not built_for or any(map(covers, built_for))


def is_integrated(device: str) -> bool:
    kind, _, index = device.partition(":")
    if kind == "vulkan":
        return adapters.adapter(int(index)).type == "integrated"
    return kind == "cuda" and bool(torch.cuda.get_device_properties(int(index)).is_integrated)


def identities(device: str) -> set[object]:
    """A GPU's UUID and its place on the bus, as far as its driver tells them."""
    kind, _, index = device.partition(":")
    if kind == "vulkan":
        found = adapters.adapters()[int(index)]
        return set(filter(None, (found.uuid, found.slot)))
    card: Any = torch.cuda.get_device_properties(int(index))
    return {bytes(card.uuid.bytes), (card.pci_domain_id, card.pci_bus_id, card.pci_device_id)}


def _vulkan_only(taken: list[str], in_torch: list[str]) -> list[str]:
    """The real Vulkan GPUs that are not `taken` through torch. A card with two drivers counts once."""
    seen, visible = ({mark for device in each for mark in identities(device)} for each in (taken, in_torch))
    real: dict[str, Adapter] = {}
    for index, found in enumerate(adapters.adapters()):
        marks = identities(device := f"vulkan:{index}")
        if found.type != "software" and not marks & seen:
            real[device] = found
        seen |= marks
    hidden = {device for device in _masked(real) if not identities(device) & visible}
    return [device for device in real if device not in hidden and not real[device].quirks.slower_than_cpu]


def _masked(cards: dict[str, Adapter]) -> set[str]:
    """A card that the environment hides from CUDA or ROCm is someone else's, though Vulkan still sees it."""
    masks = [os.environ[name] for name in _ROCM_MASKS if name in os.environ]
    amd = sorted(
        (device for device in cards if cards[device].vendor == AMD), key=lambda d: cards[d].slot or ()
    )
    cuda_mask = "CUDA_VISIBLE_DEVICES" in os.environ
    if torch.version.hip:  # All but those that torch sees.
        return set(amd) if masks or cuda_mask else set()
    left = amd
    for mask in masks:  # With no ROCm to ask, its numbers are taken to follow the bus.
        numbers = [number.strip() for number in mask.split(",")]
        left = [left[int(number)] for number in numbers if number.isdecimal() and int(number) < len(left)]
    nvidia = {
        device for device in cards if cards[device].vendor == NVIDIA and torch.version.cuda and cuda_mask
    }
    return nvidia | {*amd} - {*left}
