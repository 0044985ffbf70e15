"""Y = X @ W.T, with W divided over each replica's devices and X over the replicas."""

import argparse
import time

import torch

import potluck


def gpus() -> list[str]:
    """CUDA's cards, or else Vulkan's, so that no card is taken twice."""
    devices = [device for device in potluck.list_devices() if device.type != "software"]
    return [d.id for d in devices if d.kind == "cuda"] or [d.id for d in devices if d.kind == "vulkan"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force-2x2", action="store_true", help="two replicas of two workers on one device")
    force = parser.parse_args().force_2x2

    best = gpus() or ["cpu"]
    if force:
        replicas = [[best[0]] * 2] * 2
    elif len(best) >= 4:
        replicas = [best[:2], best[2:4]]
    else:
        replicas = [best[:2]]
    group = len(replicas[0])
    print(f"Layout: {len(replicas)} replica(s) of {group} device(s): {replicas}")

    torch.manual_seed(0)
    w, x = torch.randn(4096, 256), torch.randn(16, 256)
    even = {"shares": [1] * group, "batch_shares": [1] * len(replicas)}
    with potluck.shard(lambda x: x @ w.T, replicas=replicas, **even) as program:
        plan = program.plan(x)  # Nothing is allocated yet.
        for device, size in zip(plan.devices, plan.weight_bytes, strict=True):
            print(f"W takes {size / 2**20:.2f} MiB on {device}")
        print(f"W takes {sum(plan.weight_bytes[:group]) / 2**20:.2f} MiB across a group")

        program(x)  # The first call uploads W.
        start = time.perf_counter()
        y = program(x)
        print(f"Time: {1000 * (time.perf_counter() - start):.2f} ms")
    print(f"Largest error: {(y - x @ w.T).abs().max().item():.2e}")


if __name__ == "__main__":
    main()
