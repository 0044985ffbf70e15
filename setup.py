"""Builds the CPU kernels: plain shared libraries, which need neither torch nor Python's headers."""

import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class BuildKernels(build_ext):
    """For Windows, MinGW-w64's gcc builds them, since Visual C++ lacks GCC's vector types.

    It does so from Linux too, given _PYTHON_HOST_PLATFORM=win-amd64 and CC=x86_64-w64-mingw32-gcc.
    """

    def get_ext_filename(self, name: str) -> str:
        windows = self.plat_name.startswith("win")
        return os.path.join(*name.split(".")) + ".pyd" if windows else super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        if not self.plat_name.startswith("win"):
            return super().build_extension(extension)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC", "gcc"), posix=False)
        # gcc takes the stack to be aligned for AVX, which on Windows it is not (its bug 54412).
        flags = [*extension.extra_compile_args, "-Wa,-muse-unaligned-vector-move", "-shared", "-static", "-s"]
        try:
            subprocess.run([*compiler, *flags, *extension.sources, "-o", target], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"MinGW-w64's gcc is missing, or failed: {error}") from error


def kernel(name: str) -> Extension:
    source = Path("src", *name.split(".")[:-1], "csrc")
    return Extension(
        name,
        sources=sorted(path.as_posix() for path in source.glob("*.c")),
        depends=sorted(path.as_posix() for path in source.glob("*.h")),
        # No contraction: results must round as they do in the references.
        extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"],
        libraries=["m"],
        optional=True,  # With no compiler the install succeeds, and the first use warns.
        py_limited_api=True,
    )


setup(
    ext_modules=[
        kernel("potluck.optim.kernels._adamw"),
        kernel("potluck.peers.algorithm._exchange"),
        kernel("potluck.training.draws._uniform"),
        kernel("potluck.weights.kernels._blocks"),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
