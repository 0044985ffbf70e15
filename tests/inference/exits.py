"""`python exits.py DEVICE RUNS`: processes that leave programs closed, collected and open, then simply end.

Each is forked before any device is touched, which saves importing torch again. It prints their statuses.
"""

import os
import sys

import torch
import torch._dynamo
import torch.export._trace

import potluck
import potluck.inference.api

model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)), torch.ones(2, 32)


def make():
    replicas = [[sys.argv[1], "cpu"], ["cpu"]]
    program = potluck.shard(model, replicas=replicas, shares=[[1, 1], [1]], batch_shares=[1, 1])
    assert torch.allclose(program(x), model(x), atol=1e-5)
    return program


if __name__ == "__main__":
    if "cuda" not in sys.argv[1]:  # A first capture imports much, but also starts CUDA if it sees a card.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        potluck.schedule(model, devices="cpu").plan(x)
    for _ in range(int(sys.argv[2])):
        if os.fork() == 0:
            make().close()
            make()
            still_open = make()
            still_open.cycle = still_open
            break
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
