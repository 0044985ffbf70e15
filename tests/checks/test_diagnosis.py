import random

import pytest

from potluck.checks.cases import CHECKS
from potluck.checks.diagnosis import diagnose
from potluck.checks.trials import Outcome
from potluck.devices.verdicts import FastPath

PRODUCTS = [FastPath.BF16_MATRICES, FastPath.MATRICES, FastPath.FP16_ARITHMETIC]


def device_with(bad):
    """A GPU with every fast path. A check takes its own shader, and the first way to multiply that is on."""

    def attempt(name, off):
        paths = CHECKS[name].shaders
        own = [path for path in paths if path not in PRODUCTS]
        if set(own) & set(off):
            return Outcome(True)
        ways = [way for way in paths if way in PRODUCTS and way not in off]
        ways = ways[FastPath.BF16_MATRICES in ways and ("bf16" not in name or FastPath.MATRICES in off) :]
        used = own + ways[:1]
        return Outcome(not set(used) & set(bad), 0.5)

    return attempt


@pytest.mark.parametrize("seed", range(30))
def test_only_the_bad_paths_are_turned_off_and_every_check_then_passes(seed):
    paths = sorted({path for check in CHECKS.values() for path in check.shaders})
    bad = random.Random(seed).sample(paths, seed % 5)
    verdict, findings = diagnose(list(CHECKS.values()), "vulkan", device_with(bad))
    assert all(each.last.right for each in findings) and not verdict.hopeless
    assert set(bad) - set(PRODUCTS) <= set(verdict.off) <= set(bad)


def test_the_path_that_takes_a_bad_ones_place_is_checked_too():
    bad = FastPath.MATRICES, FastPath.FP16_ARITHMETIC
    assert diagnose(list(CHECKS.values()), "vulkan", device_with(bad))[0].off == bad


def test_wrong_numbers_with_no_remedy_are_hopeless_but_a_kernel_that_does_not_run_is_not():
    outcomes = {"fp16 product": Outcome(False, 0.5), "sampling": Outcome(False, fault="no such card")}
    verdict, _ = diagnose([CHECKS[name] for name in outcomes], "vulkan", lambda name, _: outcomes[name])
    assert (verdict.off, verdict.hopeless) == ((), ("fp16 product",))
