"""AMD's and Intel's real Vulkan drivers, on stand-ins for the kernel. They compile, and run nothing."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from compile_kernels import MARK

from potluck.backends.vulkan.compiler.dispatch import Kernel
from potluck.devices.vulkan.adapters import Adapter

MESA = Path.home() / ".cache/potluck-ci/mesa-backports"
TARGETS = {
    "rdna2": {"AMDGPU_GPU_ID": "navi21"},
    "rdna3": {"AMDGPU_GPU_ID": "navi31"},
    "amd-integrated": {"AMDGPU_GPU_ID": "renoir"},
    "arc-a770": {"PCI_ID": "0x56a0", "VRAM": "1"},
    "iris-xe": {"PCI_ID": "0x9a49"},
}


class Compiled(NamedTuple):
    seconds: float
    spills: int  # Instructions that move registers to memory or back. On AMD, only those in a loop count.


def _run(
    target: str, kernels: Sequence[Kernel] | None = None, assembly: bool = False
) -> subprocess.CompletedProcess[bytes]:
    amd, libraries = "AMDGPU_GPU_ID" in TARGETS[target], next(MESA.glob("usr/lib/*-linux-gnu"))
    manifest = MESA / "usr/share/vulkan/icd.d" / ("radeon_icd.json" if amd else "intel_icd.json")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "i915-node").touch()
        Path(folder, "kernels").write_bytes(pickle.dumps(kernels))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")} | {
            "LD_LIBRARY_PATH": str(libraries),
            "LD_PRELOAD": str(libraries / "libamdgpu_noop_drm_shim.so" if amd else MESA / "libi915_shim.so"),
            "VK_ICD_FILENAMES": str(manifest),
            "NODEVICE_SELECT": "1",
            "MESA_SHADER_CACHE_DISABLE": "true",
            "XDG_CACHE_HOME": folder,
            "RADV_DEBUG": "shaderstats" + ",cs,asm" * assembly,
            "INTEL_DEBUG": "cs",
            **TARGETS[target],
        }
        command = [
            sys.executable,
            Path(__file__).resolve().with_name("compile_kernels.py"),
            *["kernels"] * (kernels is not None),
        ]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"The driver of {target} failed:\n{done.stderr.decode()[-3000:]}")
    return done


def describe(target: str) -> Adapter:
    return pickle.loads(_run(target).stdout)


def compile_all(target: str, kernels: Sequence[Kernel]) -> list[Compiled]:
    reports = _reports(target, kernels)
    # AMD's scalar registers spill into vector ones, which costs no memory. Its assembly is slow to print.
    suspects = [kernel for kernel in kernels if re.search(r"^Scratch size: [^0]", reports[kernel][1], re.M)]
    listings = _reports(target, suspects, assembly=True) if suspects else {}
    return [
        Compiled(seconds, _spills_in_loops(listings[kernel][1]) if kernel in listings else _spills(text))
        for kernel, (seconds, text) in reports.items()
    ]


def _reports(
    target: str, kernels: Sequence[Kernel], assembly: bool = False
) -> dict[Kernel, tuple[float, str]]:
    """The seconds that each took, and what the driver printed of it."""
    _, _, *parts, _ = re.split(
        rf"^{MARK} (\S+)$", _run(target, kernels, assembly).stderr.decode(), flags=re.M
    )
    return dict(zip(kernels, zip(map(float, parts[1::2]), parts[::2], strict=True), strict=True))


def _spills(report: str) -> int:
    found = re.findall(r"^SIMD\d+ shader: .* (\d+):(\d+) spills:fills|^Scratch size: 0", report, re.M)
    if not found:
        raise RuntimeError(f"The driver gave no statistics:\n{report[:3000]}")
    return max(int(spills or 0) + int(fills or 0) for spills, fills in found)


def _spills_in_loops(assembly: str) -> int:
    """A loop reaches from a label to a later branch back to it."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(BB\d+):", assembly, re.M)}
    loops = [
        range(labels[m[1]], m.start()) for m in re.finditer(r"^\s+s_c?branch\S* (BB\d+)", assembly, re.M)
    ]
    spills = [match.start() for match in re.finditer(r"^\s+(scratch|buffer)_(load|store)", assembly, re.M)]
    if not (spills and any(loops)):
        raise RuntimeError(f"The driver's assembly shows no spill, or no loop:\n{assembly[:3000]}")
    return sum(any(place in loop for loop in loops) for place in spills)
