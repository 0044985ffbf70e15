import weakref

import pytest
import torch

from potluck import AdamW4bit
from potluck.optim.snapshot import layout_check, plain_layout_check

OTHERS = {
    "dtype": lambda x: x.int(),
    "shape": lambda x: x[:3],
    "rank": lambda x: x[None],
    "strides": lambda x: x.T,
    "device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "type": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


@pytest.mark.parametrize("build", [layout_check, plain_layout_check])
@pytest.mark.parametrize("other", OTHERS)
def test_any_change_of_layout_is_seen(build, other):
    first, second = torch.zeros(2), torch.zeros(4, 4)
    check = build([first, second])
    assert check(first.clone(), second.clone())
    assert not check(first, OTHERS[other](second))


def test_new_gradients_reuse_the_plan_and_old_ones_are_freed():
    param = torch.nn.Parameter(torch.zeros(5000))
    optimizer, plans = AdamW4bit([param]), []
    for _ in range(3):
        param.grad = torch.ones(5000)
        optimizer.step()
        plans.append(optimizer._prepared)
        grad = weakref.ref(param.grad)
        optimizer.zero_grad()
        assert grad() is None
    assert plans[0] is plans[2]
