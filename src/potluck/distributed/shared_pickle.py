"""A value, packed once by the caller for its own workers. Tensors and arrays go in memory that all share.

The memory is a file with no name, so it ends with the last process that holds it. Workers map it
copy-on-write: reading costs nothing, and one that writes changes only its own copy. What is already mapped
from a file, as a model's weights are, is mapped again from there.
"""

import importlib
import linecache
import marshal
import mmap
import os
import pickle
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from potluck.system.processes import descriptor_of, handle_of
from potluck.weights.mappings import FileRange, Mappings

_ALIGNMENT = 64
_PIECE = 1 << 22  # Bytes.
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@contextmanager
def packed(value: Any) -> Iterator[int]:
    """A file's handle, from which `unpack` gives the value back."""
    nameless = hasattr(os, "memfd_create")
    with open(os.memfd_create("potluck"), "w+b") if nameless else tempfile.TemporaryFile() as file:
        with tempfile.SpooledTemporaryFile() as text:
            packer = _Packer(text, file)
            try:
                packer.dump(value)
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
                raise TypeError(
                    f"The model, data and functions must be sent to the workers, and one cannot be: {error}. "
                    "Open files, locks and connections on first use, not ahead of the call."
                ) from error
            finally:
                for module in packer.by_value:
                    cloudpickle.unregister_pickle_by_value(module)
            start = file.tell()
            text.seek(0)
            file.write(text.read() + start.to_bytes(8, "little"))
        del packer
        file.flush()
        yield handle_of(file.fileno())


def unpack(handle: int) -> Any:
    memory = mmap.mmap(descriptor_of(handle), 0, access=mmap.ACCESS_COPY)
    memory.seek(int.from_bytes(memory[-8:], "little"))
    return _Unpacker(memory).load()


class _Block:
    """Bytes in the shared file, as a start and a size, or in another. Each arrives as a uint8 tensor."""

    def __init__(self, place: tuple[int, int] | FileRange) -> None:
        self.place = place


class _Packer(cloudpickle.Pickler):
    def __init__(self, text: IO[bytes], file: IO[bytes]) -> None:
        super().__init__(text, protocol=5)
        self._file = file
        self._blocks: dict[object, tuple[_Block, object]] = {}  # Kept alive, so that no address is reused.
        self._seen: set[str] = set()
        self._mappings = Mappings()
        self.by_value: list[ModuleType] = []

    def persistent_id(self, value: Any) -> tuple[int, int] | FileRange | None:
        return value.place if type(value) is _Block else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, nn.Parameter) and _is_ordinary(value):
            return self._reduce_tensor(value)
        if type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            return self._reduce_array(value)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            # torch makes its class on the fly and forbids pickling it. cloudpickle can carry the class.
            return object.__new__, (type(value),), vars(value)
        if type(value) is CodeType:
            # cloudpickle drops the file's name, and a notebook's cells have no file. Tracebacks need both.
            lines = None if os.path.isfile(value.co_filename) else linecache.getlines(value.co_filename)
            return _code, (marshal.dumps(value), lines)
        if isinstance(value, type | FunctionType):
            self._carry_if_unimportable(value.__module__)
        elif isinstance(value, ModuleType):
            self._carry_if_unimportable(value.__name__)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and type(value) is FunctionType and _of_a_library(value):
            return _reduce_closure(value)
        return reduced

    def _block(self, key: object, source: object, pieces: Callable[[], Iterable[Any]]) -> _Block:
        if key not in self._blocks:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._blocks[key] = _Block((self._file.tell(), sum(map(self._file.write, pieces())))), source
        return self._blocks[key][0]

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()  # written once, however many views it has

        def pieces() -> Iterator[Any]:  # Copies, since NumPy would end a copy-on-write tensor's sharing.
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            return (piece.to("cpu", copy=True).numpy().data for piece in whole.split(_PIECE))

        where = self._mappings.find(tensor)
        block = _Block(where) if where else self._block(id(storage), storage, pieces)
        view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        kind = type(tensor) is nn.Parameter, tensor.requires_grad and tensor.is_leaf, tensor.device
        return _tensor, (block, *view, *kind), vars(tensor) or None, None, None, _set_attributes

    def _reduce_array(self, array: np.ndarray) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if not root.flags.forc:
            root = array = np.ascontiguousarray(array)
        offset = array.ctypes.data - root.ctypes.data
        view = array.shape, array.dtype, offset, array.strides
        if isinstance(root, np.memmap) and root.mode != "c" and os.path.isfile(root.filename or ""):
            return _mapped_array, (str(root.filename), root.offset, root.nbytes, *view)
        block = self._block(id(root), root, lambda: [root.ravel("K").view(np.uint8).data])
        return _array, (block, *view)

    def _carry_if_unimportable(self, name: str | None) -> None:
        """A module loaded from a path, as pytest loads tests, cannot be imported by name in a worker."""
        if name is None or name in self._seen or name == "__main__" or name not in sys.modules:
            return
        self._seen.add(name)
        module = sys.modules[name]
        if name not in cloudpickle.list_registry_pickle_by_value() and not _importable(module):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)


class _Unpacker(pickle.Unpickler):
    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__(memory)
        self._memory = memory
        self._blocks: dict[object, torch.Tensor] = {}
        self._mappings = Mappings()

    def persistent_load(self, place: tuple[int, int] | FileRange) -> torch.Tensor:
        if place not in self._blocks:
            self._blocks[place] = (
                self._mappings.reopen(place)
                if isinstance(place, FileRange)
                else torch.frombuffer(self._memory, dtype=torch.uint8, offset=place[0], count=place[1])
            )
        return self._blocks[place]


def _is_ordinary(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return plain and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _of_a_library(function: FunctionType) -> bool:
    name = function.__globals__.get("__name__", "")
    if name == "__main__" or getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__:
        return False
    installed = (function.__globals__.get("__file__") or "").startswith(_INSTALLED)
    return installed and name not in cloudpickle.list_registry_pickle_by_value()


def _reduce_closure(function: FunctionType) -> Any:
    """A library's inner function, such as a hook, which must share its module's globals in the worker too.

    cloudpickle would give it copies of them, and the rest of the library would not see what it writes there.
    """
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            cells[index] = cell.cell_contents
    names = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"
    state = cells, {name: getattr(function, name) for name in names}
    return _closure, (function.__code__, function.__globals__["__name__"]), state, None, None, _fill_closure


def _closure(code: CodeType, module: str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_closure(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    cells, attributes = state
    for index, contents in cells.items():
        function.__closure__[index].cell_contents = contents
    for name, value in attributes.items():
        setattr(function, name, value)


def _importable(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if file is not None and (file.startswith(_INSTALLED) or not file.endswith(".py")):
        return True
    top = module.__name__.partition(".")[0]
    specs = map(partial(_find, top), sys.meta_path)
    spec = next((spec for spec in specs if spec is not None), None)
    if spec is None or file is None:
        return spec is not None
    places = [spec.origin or "", *(os.path.join(path, "") for path in spec.submodule_search_locations or ())]
    return any(place and os.path.realpath(file).startswith(os.path.realpath(place)) for place in places)


def _find(name: str, finder: Any) -> Any:
    try:
        return finder.find_spec(name, None)
    except (AttributeError, ImportError, KeyError, ValueError):
        return None


def _code(marshalled: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def _tensor(
    block: torch.Tensor,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    parameter: bool,
    requires_grad: bool,
    device: torch.device,
) -> torch.Tensor:
    tensor = block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), offset, shape, strides).to(device)
    return nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _array(block: torch.Tensor, shape: Any, dtype: np.dtype, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, block.numpy(), offset, strides)


def _mapped_array(
    path: str, start: int, size: int, shape: Any, dtype: np.dtype, offset: int, strides: Any
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "c", start, size), offset, strides)
