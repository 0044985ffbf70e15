"""`stored/objects-0.1.0.pt` is a dict of what release 0.1.0 returned or raised, from its `torch.save`."""

import doctest
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import potluck
from potluck import peers, pickles
from potluck.errors import OutOfMemory, error_class

STORED = Path(__file__).parent / "stored/objects-0.1.0.pt"
CLASSES = [name for name in pickles.HOMES if name[0].isupper()]


class UsersError(potluck.Error):
    pass


def modules_named(value):
    names = (name for op, name, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL")
    return {name.split()[0] for name in names if name.startswith("potluck")}


@pytest.mark.parametrize("stored_again", [False, True])
def test_what_the_first_release_stored_still_loads(stored_again):
    old = torch.load(STORED, weights_only=False)
    if stored_again:
        assert modules_named(old) == {"potluck"}
        old = pickle.loads(pickle.dumps(old))
    assert type(old["device"]) is potluck.Device and old["device"].id == "cpu"
    assert old["result"].eval_history == [old["record"].evaluation] and old["result"].devices[0].samples == 4
    assert old["result"].model(torch.ones(4)).isfinite()
    assert old["peer_result"].peer == "peer-0" and old["peer_record"].neighbours == ("peer-1",)
    assert torch.equal(peers.topology(old["topology"]).weights, peers.topology("ring", 4).weights)
    assert 'name = "lab-a"' in old["site"].entry()
    assert type(old["error"]) is potluck.Error and "cuda:9 was asked for" in str(old["error"])
    assert isinstance(old["mismatch"], ValueError) and "seed is 0 there" in str(old["mismatch"])
    assert all(isinstance(error, potluck.Error) and str(error) == "Its message." for error in old["others"])
    optimizer = old["optimizer"]
    [(parameter, state)] = optimizer.state.items()
    parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert type(optimizer) is potluck.AdamW4bit and state["step"] == 2


@pytest.mark.slow
def test_old_paths_work_in_a_process_that_has_not_imported_potluck():
    program = """
from potluck.hardware.devices import resolve_devices
import pickle
assert resolve_devices("cpu") == ["cpu"]
assert pickle.loads(b"cpotluck.graph.plan\\nCopy\\n.")(0, 1, 8).bytes == 8
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", CLASSES)
def test_a_stored_class_is_named_by_the_package(name):
    assert modules_named(getattr(potluck, name)) == {"potluck"}


@pytest.mark.parametrize("name", ["AdamW4bit", "Topology"])
def test_the_example_of_a_stored_class_passes(name):
    """pytest collects only the docstrings of classes whose `__module__` is the file's."""
    scope = vars(sys.modules[getattr(potluck, name).__init__.__module__]) | {"topology": peers.topology}
    [example] = doctest.DocTestFinder(recurse=False).find(getattr(potluck, name), globs=scope)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize(("kind", "builtin"), [(OutOfMemory, MemoryError), (error_class(KeyError), KeyError)])
def test_an_error_keeps_its_message_notes_and_builtin_class(kind, builtin):
    error = kind("Its message.")
    error.add_note("A note.")
    loaded = pickle.loads(pickle.dumps(error))
    assert isinstance(loaded, potluck.Error) and isinstance(loaded, builtin)
    assert (str(loaded), loaded.__notes__) == ("Its message.", ["A note."])
    assert modules_named(error) == {"potluck"}


def test_a_users_subclass_of_error_stays_itself():
    assert type(pickle.loads(pickle.dumps(UsersError()))) is UsersError
