"""Builds the CPU kernel: a plain shared library, which needs neither torch nor Python's headers."""

from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("src/potluck/optim/csrc")

setup(
    ext_modules=[
        Extension(
            "potluck.optim._adamw",
            sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
            # No contraction: v must round as it does in the reference.
            extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"],
            libraries=["m"],
            optional=True,  # With no compiler the install succeeds, and the first step warns.
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
