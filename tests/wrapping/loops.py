"""Run one loop on a plain model and on a wrapped one, and count what crosses."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import potluck
from potluck import torch_private
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime.recording import Recording

DEVICE = "vulkan:0"


def perceptron(width=8):
    return nn.Sequential(
        nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


class Merging(nn.Linear):
    """As loralib's layers are."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.requires_grad, self.merged = False, False
        self.down, self.up = nn.Parameter(torch.randn(2, sizes[0])), nn.Parameter(torch.zeros(sizes[1], 2))

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.up @ self.down
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


def merging():
    model = nn.Sequential(Merging(6, 8), nn.Tanh(), Merging(8, 3))
    model[2].weight.requires_grad = True
    return model


def batch(seed=0, rows=5):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator)


def loss_of(model, seed=0, rows=5):
    x, y = batch(seed, rows)
    return F.cross_entropy(model(x), y)


def train(model, optimizer, steps=3):
    losses = []
    for step in range(steps):
        loss = loss_of(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def gradients(model):
    return {name: p.grad if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def llama(vocabulary=96, layers=2, **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def tokens(seed=0, shape=(2, 12), vocabulary=96):
    ids = torch.randint(3, vocabulary, shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def same_as_plain(loop, make=perceptron, devices=DEVICE, atol=2e-5, rtol=1e-4, **options):
    """What `loop(model)` returns, and the weights and gradients that it leaves. Gives the wrapped run's."""
    outcomes = []
    for wrapped in (False, True):
        torch.manual_seed(0)
        model = make()
        if wrapped:
            assert potluck.wrap(model, devices, **options) is model
        torch.manual_seed(1)
        seen = loop(model), dict(model.state_dict()), gradients(model)
        outcomes.append(tree_map(lambda x: x.detach().clone() if torch.is_tensor(x) else x, seen))
        potluck.unwrap(model)
    torch.testing.assert_close(outcomes[1], outcomes[0], atol=atol, rtol=rtol)
    return outcomes[1][0]


class Traffic:
    """The bytes that go to and from Vulkan devices, and how many recordings run."""

    def __init__(self, monkeypatch):
        self.reset()
        upload, download, replay = VulkanBackend.upload, VulkanBackend.download, Recording.__call__

        def up(backend, region, tensor):
            self.up += tensor.nbytes
            return upload(backend, region, tensor)

        def down(backend, region, value):
            self.down += value.nbytes
            return download(backend, region, value)

        def run(recording):
            self.runs += 1
            return replay(recording)

        monkeypatch.setattr(VulkanBackend, "upload", up)
        monkeypatch.setattr(VulkanBackend, "download", down)
        monkeypatch.setattr(Recording, "__call__", run)

    def reset(self):
        self.up = self.down = self.runs = 0


class _Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch_private.op_name(func) in ("mm", "addmm", "addmm_", "bmm", "convolution", "linear"):
            tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
            if not any(isinstance(each, torch_private.FakeTensor) or each.is_meta for each in tensors):
                self.seen.append([tuple(each.shape) for each in tensors])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def products_on_the_host():
    """The operands' shapes of each product and convolution that torch itself computes."""
    with _Products() as mode:
        yield mode.seen
