import gc
import linecache
import os
import threading
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from training import toy_models as toy

from potluck.distributed.shared_pickle import packed, unpack
from potluck.training.models import own_model


@pytest.fixture(scope="module", autouse=True)
def mappings_closed():
    """An unpacked model in a reference cycle keeps its file open, which later tests would take for a leak."""
    yield
    gc.collect()


def round_trip(value):
    with packed(value) as descriptor:
        return unpack(descriptor), os.fstat(descriptor).st_size


def test_views_of_one_storage_are_stored_once():
    tensor, array = torch.randn(100, 1000), np.arange(100_000.0).reshape(100, 1000)
    value = [list(tensor), tensor.T, list(array), array[::-2].T]
    copied, size = round_trip(value)
    assert size < 1.05 * (tensor.nbytes + array.nbytes)
    torch.testing.assert_close(copied[:2], value[:2], rtol=0, atol=0)
    assert np.array_equal(copied[2], array) and np.array_equal(copied[3], value[3])


def test_odd_values_arrive():
    tensors = [
        torch.empty(0, 2),
        torch.tensor(True),
        torch.ones(3).bfloat16(),
        torch.eye(2).to_sparse(),
        torch.ones(1).expand(5),
        torch.tensor([1j]).conj(),
    ]
    arrays = [
        np.array(["a", "bc"]),
        np.array([{}, 1]),
        np.array(3),
        np.zeros(2, "i1,f8"),
        np.broadcast_to(np.arange(2), (3, 2)),
        np.asfortranarray(np.eye(2, 3)),
    ]
    (got_tensors, got_arrays), _ = round_trip((tensors, arrays))
    torch.testing.assert_close(got_tensors, tensors)
    assert all(np.array_equal(a, b) and a.dtype == b.dtype for a, b in zip(got_arrays, arrays, strict=True))


def test_a_worker_that_writes_changes_only_its_own_copy():
    with packed(torch.zeros(5000)) as descriptor:
        unpack(descriptor).fill_(1)
        assert not unpack(descriptor).any()


def test_a_mapped_file_is_mapped_again_not_copied(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(100_000))
    copied, size = round_trip(np.load(tmp_path / "tokens.npy", mmap_mode="r")[500::7])
    assert size < 2000
    assert np.array_equal(copied, np.arange(500, 100_000, 7))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_tied_frozen_and_parametrized_models_arrive(wrap):
    model = toy.seeded(toy.Branching)
    wrap(model.last)
    copied, _ = round_trip(own_model(model, 0))
    assert copied.first.weight is copied.tied.weight and not copied.frozen.weight.requires_grad
    for each in (model, copied):
        toy.squared_error(each, toy.points().tensors).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, copied)))


def test_what_cannot_travel_is_explained():
    with pytest.raises(TypeError, match=r"must be sent to the workers.*lock"):
        round_trip([threading.Lock()])


def test_a_traceback_shows_the_line_of_a_notebooks_cell():
    source, scope = "def fail():\n    return 1 / 0\n", {}
    exec(compile(source, "cell-3", "exec"), scope)
    linecache.cache["cell-3"] = (len(source), None, source.splitlines(keepends=True), "cell-3")
    with packed(scope["fail"]) as pickled:
        del linecache.cache["cell-3"]
        fail = unpack(pickled)
    with pytest.raises(ZeroDivisionError) as caught:
        fail()
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.lineno, last.line) == ("cell-3", 2, "return 1 / 0")
