"""Hold a Vulkan device's loss, gradients and buffers equal to eager autograd's on the CPU."""

import contextlib
import copy

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from potluck.compiler.trace.draws import Draws, random_substitutes
from potluck.training.replicas.device_model import DeviceModel


class SameDraws(TorchDispatchMode):
    """Eager torch, with the device's random numbers."""

    def __init__(self, seed):
        super().__init__()
        self._substitutes = random_substitutes(Draws(torch.tensor(seed)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self._substitutes.get(func, func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def same_draws(seed):
    with sdpa_kernel(SDPBackend.MATH), enable_python_dispatcher(), SameDraws(seed):
        yield


class Pair:
    """A model on the device, and its twin in eager torch."""

    def __init__(self, model, loss_fn):
        self.model, self.twin, self.loss_fn = model, copy.deepcopy(model), loss_fn
        self.function = lambda model, batch: (loss_fn(model, batch),)
        self.device_model = DeviceModel(model, "vulkan:0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.device_model.close()

    def check(self, *batches, seed=None, precision=None, tolerance=2e-5):
        """The gradients of the batches add up. `tolerance` is of each tensor's largest element."""
        self.device_model.clear_gradients()
        self.twin.zero_grad()
        for batch in batches:
            with contextlib.nullcontext() if seed is None else same_draws(seed):
                expected = self.loss_fn(self.twin, copy.deepcopy(batch))
            expected.backward()
            (loss,) = self.device_model.run(
                self.function, batch, seed=seed or 0, gradients=True, precision=precision
            )
            assert abs(loss - expected.item()) <= tolerance * abs(expected.item())
        self.device_model.download_gradients()
        self.device_model.download(self.model.buffers())
        # Some gradients, such as that of a key's bias, are nothing but rounding.
        floor = 0.01 * max(p.grad.abs().max().item() for p in self.twin.parameters() if p.grad is not None)
        for (name, ours), theirs in zip(self.model.named_parameters(), self.twin.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
            if theirs.grad is not None:
                _assert_close(name, ours.grad, theirs.grad, tolerance, floor)
        for (name, ours), theirs in zip(self.model.named_buffers(), self.twin.buffers(), strict=True):
            _assert_close(name, ours, theirs, tolerance, 0)


def _assert_close(name, ours, theirs, tolerance, floor):
    atol = tolerance * max(theirs.abs().max().item(), floor) if theirs.is_floating_point() else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, msg=lambda text: f"{name}: {text}")


def check(model, loss_fn, *batches, fallbacks=(), **options):
    with Pair(model, loss_fn) as pair:
        for batch in batches:
            pair.check(batch, **options)
        assert pair.device_model.fallbacks == set(fallbacks)
        return pair.device_model.captures.count
