"""A session's tensors hold what was uploaded, and closing it gives everything back."""

import gc
import random
import weakref

import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from inference.tiny_models import llama, mlp, text

import potluck
from potluck.compiler.planning.machine import Machine
from potluck.ir.graph import DeviceState, Weight
from potluck.runtime import tensors
from potluck.runtime.session import Session
from potluck.runtime.tensors import download, downloads, upload, upload_together


@pytest.fixture(params=["cpu", "vulkan:0"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("driver")
    return request.param


def held_blocks(session, monkeypatch):
    """The blocks of the first device that are allocated from now on, and not yet freed."""
    backend, blocks = session.machine.backends[0], {}
    allocate, free = backend.allocate, backend.free

    def allocating(size):
        block = allocate(size)
        return blocks.setdefault(id(block), block)

    monkeypatch.setattr(backend, "allocate", allocating)
    monkeypatch.setattr(backend, "free", lambda block: free(blocks.pop(id(block), block)))
    return blocks


def test_closing_frees_what_the_caller_holds_although_it_still_names_it(device, monkeypatch):
    session = Session(Machine([device], [None]))
    blocks = held_blocks(session, monkeypatch)
    held = session.hold(0, [Weight(DeviceState("state"), (1024,), torch.float32)])
    assert list(blocks) == [id(held[0].region.block)]
    session.close()
    assert not blocks


def test_tensors_come_back_as_they_went(device):
    torch.manual_seed(0)
    x = torch.randn(3, 5)
    sent = [x, x.T, x[0].expand(2, 5), x[0, 0], x[:0], x > 0, x.half(), x.bfloat16(), x.long() << 40]
    session = Session(Machine([device], [None]))
    held = session.hold(0, [Weight(DeviceState(f"{i}"), tuple(t.shape), t.dtype) for i, t in enumerate(sent)])
    upload(zip(held, [tensor.clone() for tensor in sent], strict=True))
    upload([(held[1], x.T)])  # A later upload leaves its neighbours alone.
    back = [torch.empty_like(tensor) for tensor in sent]
    download(zip(held, back, strict=True))
    session.close()
    torch.testing.assert_close(back, sent, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_neighbours_that_cross_together_are_those_that_cross_alone(device, seed, monkeypatch):
    monkeypatch.setattr(tensors, "_SPAN", 4096)
    monkeypatch.setattr(tensors, "_IN_FLIGHT", 8192)
    torch.manual_seed(seed)
    draw = random.Random(seed)
    dtypes = [torch.float32] * 4 + [torch.bfloat16, torch.bool]
    forms = [(draw.choice([0, 3, 64, 64, 128, 1024]), draw.choice(dtypes)) for _ in range(60)]
    old, new = ([torch.randn(2, size).round().to(dtype).T for size, dtype in forms] for _ in range(2))
    session = Session(Machine([device], [None]))
    held = session.hold(0, [Weight(DeviceState(f"{i}"), tuple(t.shape), t.dtype) for i, t in enumerate(old)])
    upload(zip(held, old, strict=True))
    chosen = draw.sample(range(60), 50)
    upload_together([(held[i], new[i]) for i in chosen])
    expected = [(new if i in chosen else old)[i] for i in range(60)]
    alone, together = [dict(downloads([each]))[0] for each in held], dict(downloads(held))
    copies = len(list(tensors._spans(held)))
    session.close()
    torch.testing.assert_close([alone, [together[i] for i in range(60)]], [expected] * 2, rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in together.values())
    assert copies == 60 if device == "cpu" else copies < 55


def test_closing_frees_every_block(device, monkeypatch):
    program = potluck.schedule(mlp(), device)
    blocks = held_blocks(program._session, monkeypatch)
    for rows in (2, 64, 3):
        program(torch.ones(rows, 64))
    assert blocks
    program.close()
    program.close()
    assert not blocks
    with pytest.raises(potluck.Error, match="closed"):
        program(torch.ones(2, 64))


@pytest.mark.slow
def test_a_closed_program_holds_none_of_the_models_tensors():
    model = llama.__wrapped__()
    with potluck.schedule(model, "cpu") as program:
        program(**text())
        program.generate(**text(), max_new_tokens=2)
    parameters = [weakref.ref(parameter) for parameter in model.parameters()]
    model.to("meta")
    gc.collect()
    assert not any(parameter() is not None and not parameter().is_meta for parameter in parameters)
