"""Run the samples that torch tests itself with, `op_db` and `module_db`, on a Vulkan device.

Results go through `potluck.schedule`, and gradients through the compiled training step. A sample passes if it
matches eager torch, on the device or by fallback, or is refused with a `potluck.Error`. The first sample of
every operation runs before the second of any, so a run that is cut short is still broad.
"""

import argparse
import collections
import copy
import faulthandler
import random
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import potluck
from potluck.training.replicas.device_model import DeviceModel

with mock.patch("torch.backends.disable_global_flags"):  # Importing torch's tests would freeze its flags.
    from torch.testing._internal import common_methods_invocations, common_modules

# Unseeded, a random operation shows itself by moving the generator.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

DTYPES = ["float32", "int64", "bool", "float16", "bfloat16", "int32", "int16", "int8", "uint8"]
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}  # Any other float gets 1e-4.
ROOM = 1 << 16  # Elements of inputs that the shared training session has gradients for.


class Sample(NamedTuple):
    name: str
    function: Callable[..., Any]  # An operation, or a module.
    arguments: tuple[Any, dict[str, Any]]
    differentiable: bool
    defined: bool = True  # `empty` and its like have shapes, but no values.


def operation_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    if dtype in info.supported_dtypes("cpu"):
        differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        for each in info.sample_inputs("cpu", dtype):
            arguments = (each.input, *each.args), each.kwargs
            yield Sample(info.full_name, info.op, arguments, differentiable, "empty" not in info.name)


def module_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for training in (False, True)[: 1 + info.train_and_eval_differ] if dtype == torch.float32 else ():
        for each in info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=training):
            made, given = each.constructor_input, each.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:  # It has no weights until then.
                module(*given.args, **given.kwargs)
            yield Sample(info.name, module, (given.args, given.kwargs), True)


class Call:
    """A sample as a function of its tensors alone."""

    def __init__(self, sample: Sample) -> None:
        self.sample, (self._leaves, self._spec) = sample, tree_flatten(sample.arguments)
        self.tensors = [x.detach() for x in self._leaves if isinstance(x, Tensor)]
        self.wanted = [x.is_floating_point() for x in self.tensors]  # Whose gradients to take.
        self.widened = False  # Whether the reference computes in float64.

    def reference_inputs(self) -> list[Tensor]:
        return [x.double() if self.widened and x.is_floating_point() else x for x in self.inputs()]

    def inputs(self) -> list[Tensor]:
        return [x.clone().contiguous() if x.layout == torch.strided else x for x in self.tensors]

    def __call__(self, tensors: list[Tensor], module: nn.Module | None = None) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._spec)
        result = (self.sample.function if module is None else module)(*args, **kwargs)
        return tree_leaves(tuple(result) if isinstance(result, torch.Size) else result)


class Holder(nn.Module):
    """Adding a piece of `zeros` to an input gives it a gradient, and leaves its sizes as symbols."""

    def __init__(self, module: nn.Module | None = None, room: int = ROOM) -> None:
        super().__init__()
        self.zeros, self.module = nn.Parameter(torch.zeros(room)), copy.deepcopy(module)

    def forward(self, call: Call, tensors: list[Tensor]) -> list[Any]:
        inputs, start = [], 0
        for x, wanted in zip(tensors, call.wanted, strict=True):
            if wanted:
                x = x + self.zeros[start : start + x.numel()].view(x.shape).to(x.dtype)
                start += x.numel()
            inputs.append(x)
        results = [y for y in call(inputs, self.module) if isinstance(y, Tensor) and y.requires_grad]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


def weighted_sum(results: list[Tensor], weights: list[Tensor]) -> Tensor:
    return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))


class Device:
    """Operations share one program and one training session, so that a shader is compiled once."""

    def __init__(self, name: str) -> None:
        self.name, self._count, self._holder = name, 0, Holder()
        self._program = potluck.schedule(lambda _, tensors: self._call(tensors), name)
        self._device_model = DeviceModel(self._holder, name)

    def forward(self, call: Call) -> str:
        module = copy.deepcopy(call.sample.function).eval() if is_module(call) else None
        expected, exact = eagerly(lambda: call(call.reference_inputs(), copy.deepcopy(module)))
        if module is None:
            self._call, self._count = call, self._count + 1  # A new number makes the program trace again.
            program, args, kwargs = self._program, (self._count, call.inputs()), {}
        else:
            program, (args, kwargs) = potluck.schedule(module, self.name), call.sample.arguments
        try:
            actual = tree_leaves(program(*args, **kwargs))
            if call.widened:  # The first comparison has checked the dtypes.
                expected = [y.to(x.dtype) for x, y in zip(actual, expected, strict=True)]
            compare(actual, expected, exact and call.sample.defined)
            return "fallback" if program.plan(*args, **kwargs).fallbacks else "device"
        finally:
            if module is not None:
                program.close()

    def backward(self, call: Call) -> str:
        if call.tensors and not call.tensors[0].to_dense().isfinite().all():
            raise NoReference("torch's own formulas for one gradient disagree at infinities and NaNs")
        module = call.sample.function if is_module(call) else None
        room = max(ROOM, sum(x.numel() for x in call.tensors))
        twin, weights = Holder(module, room), []

        def gradients() -> list[Any]:
            results = twin(call, call.reference_inputs())
            weights[:] = [torch.linspace(2, -1, y.numel()).view(y.shape) for y in results]
            twin.zero_grad()
            weighted_sum(results, weights).backward()
            return [p.grad for p in twin.parameters()]

        # Torch has no gradient for some arguments, such as a loss's class weights.
        try:
            expected, exact = eagerly(gradients)
        except NoReference:
            call.wanted = [is_float and i == 0 for i, is_float in enumerate(call.wanted)]
            twin = Holder(module, room)
            expected, exact = eagerly(gradients)
        shared = module is None and room == ROOM
        holder = self._holder if shared else Holder(module, room)
        device_model = self._device_model if shared else DeviceModel(holder, self.name)
        try:
            device_model.clear_gradients()
            device_model.fallbacks.clear()
            batch = call.inputs(), weights
            device_model.run(
                lambda model, b: [weighted_sum(model(call, b[0]), b[1])], batch, seed=0, gradients=True
            )
            device_model.download_gradients()
            device_model.download(holder.buffers())
            narrowest = next((x.dtype for x in call.tensors if x.dtype in TOLERANCE), None)
            actual = [p.grad for p in holder.parameters()]
            compare([*actual, *holder.buffers()], [*expected, *twin.buffers()], exact, narrowest)
            return "fallback" if device_model.fallbacks else "device"
        finally:
            if not shared:
                device_model.close()


class NoReference(Exception):
    """Eager torch itself does not take the sample."""


class Wrong(Exception):
    pass


def is_module(call: Call) -> bool:
    return isinstance(call.sample.function, nn.Module)


def eagerly(function: Callable[[], list[Any]]) -> tuple[list[Any], bool]:
    """The results, and whether they are free of random numbers."""
    state = torch.get_rng_state()
    try:
        return function(), torch.equal(state, torch.get_rng_state())
    except Exception as error:
        raise NoReference(error) from error


def compare(actual: list[Any], expected: list[Any], values: bool, dtype: torch.dtype | None = None) -> None:
    try:
        for ours, theirs in zip(actual, expected, strict=True):
            if not isinstance(theirs, Tensor):
                assert ours == theirs, f"{ours} is not {theirs}"
                continue
            assert isinstance(ours, Tensor), f"{ours} is no tensor"
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{ours.shape}, {ours.dtype}"
            if values:
                rtol = atol = 0.0
                if theirs.is_floating_point() or theirs.is_complex():
                    rtol = TOLERANCE.get(dtype or theirs.dtype, 1e-4)
                    sizes = theirs.detach().to_dense().abs().double().nan_to_num(0, 0, 0)
                    atol = rtol * max(0.1, sizes[sizes > 0].median().nan_to_num().item())
                torch.testing.assert_close(ours, theirs.detach(), rtol=rtol, atol=atol, equal_nan=True)
    except (AssertionError, ValueError) as error:
        raise Wrong(error) from None


def outcome(check: Callable[[Call], str], call: Call) -> tuple[str, str]:
    try:
        return check(call), ""
    except NoReference as error:
        return "no reference", str(error)
    except potluck.Error as error:
        return "refused", str(error)
    except Wrong as error:
        # torch's own rounding may be the larger, so a more precise reference has the last word.
        if not call.widened and "not close" in str(error):
            call.widened = True
            if (again := outcome(check, call))[0] in ("device", "fallback"):
                return again
        return "WRONG", str(error)
    except Exception as error:
        if any(x.layout != torch.strided for x in call.tensors) and "Make it a dense one" in str(error):
            return "refused", str(error)  # As a TypeError.
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "CRASHED", f"{error!r} at {place.filename}:{place.lineno}"


def samples(options: argparse.Namespace) -> Iterator[tuple[str, Sample]]:
    """In rounds. Each takes one more sample of each operation and module, in each dtype."""
    sources = [(operation_samples, info.full_name, info) for info in common_methods_invocations.op_db]
    sources += [(module_samples, info.name, info) for info in common_modules.module_db]
    sources = [source for source in sources if re.fullmatch(options.only, source[1])]
    random.Random(options.seed).shuffle(sources)
    sources = sources[: options.operations][options.part[0] :: options.part[1]]

    def drawn(dtype: str, make: Any, name: str, info: Any) -> Iterator[tuple[str, Sample]]:
        torch.manual_seed(0)
        made = [(f"{name} {dtype} #{i}", each) for i, each in enumerate(make(info, getattr(torch, dtype)))]
        random.Random(f"{options.seed} {name}").shuffle(made)
        yield from made[: options.samples]

    queues = [drawn(dtype, *source) for dtype in options.dtypes for source in sources]
    while queues:
        left = []
        for queue in queues:
            if found := next(queue, None):
                left.append(queue)
                yield found
        queues = left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument(
        "--only", default=".*", help="a regular expression for names, such as 'nn.Conv.*|add'"
    )
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--operations", type=int, help="draw this many operations and modules (default: all)")
    parser.add_argument("--samples", type=int, help="draw this many samples of each (default: all)")
    parser.add_argument(
        "--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="run part I, from 0, of N"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the samples that pass too")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    device, counts = Device(options.device), collections.Counter()
    for label, sample in samples(options):
        for check in (device.forward, device.backward)[: 1 + sample.differentiable]:
            verdict, reason = outcome(check, Call(sample))
            counts[check.__name__, verdict] += 1
            if options.verbose or verdict.isupper():
                shown = tree_map_only(Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], sample.arguments)
                detail = reason and f"{shown}: {' '.join(reason.split())}"
                print(f"{verdict}: {label} {check.__name__} {detail}", flush=True)
    for (direction, verdict), count in sorted(counts.items()):
        print(f"{count:7} {direction} {verdict}")
    return int(not counts or any(verdict.isupper() for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
