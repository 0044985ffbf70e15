"""Builds the CPU kernels: plain shared libraries, which need neither torch nor Python's headers."""

from pathlib import Path

from setuptools import Extension, setup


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
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
