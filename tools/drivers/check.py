"""Compile the kernels of a quantized Llama's generation and LoRA step with AMD's and Intel's real drivers.

It fails if a kernel spills registers in a loop (on Intel, anywhere), or takes over 5 s.
Run .ci/install-drivers first.
"""

import argparse
import dataclasses
import sys

from selection import kernels_of, one_of_each
from targets import TARGETS, compile_all, describe
from workload import workload

from potluck.backends.vulkan.tuning import trials

MOST_SECONDS = 5.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=list(TARGETS))
    parser.add_argument("--all", action="store_true", help="also the kernels that differ only in sizes")
    options, splits, faults = parser.parse_args(), workload(), 0
    for target in options.only:
        adapter = describe(target)
        rivals = {name: value for trial in trials(adapter) for name, value in trial.rival.items()}
        either = {adapter.limits, dataclasses.replace(adapter.limits, **rivals)}
        kernels = list({kernel: None for limits in either for kernel in kernels_of(splits, limits)})
        kernels = kernels if options.all else one_of_each(kernels)
        results = compile_all(target, kernels)
        shaders = ", ".join(sorted({kernel.shader for kernel in kernels}))
        longest = max(result.seconds for result in results)
        print(f"{target}: {len(kernels)} kernels, the slowest in {longest:.1f} s, of {shaders}", flush=True)
        for kernel, (seconds, spilled) in zip(kernels, results, strict=True):
            if spilled or seconds > MOST_SECONDS:
                faults += 1
                tiles = {n: v for n, v in kernel.constants if n.startswith(("TILE", "PASS", "SUBGROUP"))}
                print(f"  spills {spilled} in {seconds:.1f} s: {kernel.shader} with {tiles}", flush=True)
    sys.exit(f"{faults} kernels spill or are slow to compile." if faults else None)


if __name__ == "__main__":
    main()
