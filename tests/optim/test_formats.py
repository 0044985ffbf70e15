"""The formats as the manual specifies them, and how closely the default follows fp32 AdamW."""

import random
import struct

import pytest
import torch

from potluck import AdamW4bit
from potluck.optim import codecs
from potluck.optim.noise import random_words, salt, step_key
from potluck.optim.ranges import read_range, write_range

CPU = torch.device("cpu")


def bits(value):
    return struct.unpack("i", struct.pack("f", value))[0]


def test_log_codes_follow_the_specification():
    m, v = torch.randn(128), 10 ** (-12 * torch.rand(128))
    noise = random_words(5, 128, CPU)
    codes, scales = codecs.encode("log", m, v, noise)
    top = -(-bits(v.max()) // 65536) * 65536
    bottom = max(bits(v.min()) // 65536 * 65536, top - 30 * 2**23)
    spacing, u = (top - bottom) // 15, (m / v.sqrt()).tolist()
    scale = max(map(abs, u))
    assert scales.tolist() == [[bits(scale), top + bottom // 65536]]
    new_m, new_v = codecs.decode("log", codes, scales)
    for i, word in enumerate(noise.tolist()):
        v_code = min(15, int((top - bits(v[i])) / spacing + word % 65536 / 65536))
        m_code = int(7 * u[i] / scale + 7 + (word >> 16) % 65536 / 65536)
        assert codes[i] == m_code + 16 * v_code
        assert bits(new_v[i]) == top - v_code * spacing
        assert new_m[i].item() == pytest.approx((m_code - 7) / 7 * scale * new_v[i].item() ** 0.5, rel=1e-6)


def test_classic_codes_are_the_nearest_published_values():
    m, v = torch.randn(4096) ** 3, torch.rand(4096) ** 2
    decoded = codecs.decode("classic", *codecs.encode("classic", m, v, torch.zeros(4096)))
    magnitudes = torch.tensor([0.0055, 0.0325, 0.0775, 0.2125, 0.4375, 0.6625, 0.8875])
    levels = torch.cat([magnitudes, -magnitudes, torch.tensor([0, 1])]), torch.arange(1, 17) / 16
    for moment, found, values in zip((m, v), decoded, levels, strict=True):
        scale = moment.view(-1, 128).abs().amax(1).repeat_interleave(128)
        nearest = values[(moment[:, None] / scale[:, None] - values).abs().argmin(1)]
        torch.testing.assert_close(found, nearest * scale)


def test_noise_is_uniform_and_uncorrelated():
    words = torch.stack([random_words(step_key(step) + salt(3), 2048, CPU) for step in range(1, 2049)])
    low, high = (words & 65535) / 65536 - 0.5, (words >> 16 & 65535) / 65536 - 0.5
    assert max(half.mean(axis).abs().max() for half in (low, high) for axis in (0, 1)) < 0.03
    for a, b in [(low, high), (low[1:], low[:-1]), (high[1:], high[:-1]), (high[:, 1:], high[:, :-1])]:
        assert abs((a * b).mean() * 12) < 0.01


def movement(build, gradients):
    """Each step's change of each element."""
    param = torch.zeros_like(gradients[0])
    optimizer, moves = build([param], lr=1e-3, weight_decay=0), []
    for param.grad in gradients:
        optimizer.step()
        moves.append(param.clone())
        param.zero_()
    return torch.stack(moves)


def test_each_of_three_decades_in_a_block_moves_as_under_adamw(device):
    decade = torch.arange(8192, device=device) % 4
    gradients = (torch.randn(400, 8192, device=device) + 0.3) * 10.0**-decade
    ours, theirs = (movement(build, gradients)[100:] for build in (AdamW4bit, torch.optim.AdamW))
    for k in range(4):
        a, b = ours[:, decade == k], theirs[:, decade == k]
        assert 0.8 < a.abs().mean() / b.abs().mean() < 1.25, k
        assert 0.8 < a.mean() / b.mean() < 1.25, k


@pytest.mark.parametrize("dropping", [slice(None), slice(0, None, 2)], ids=["all", "half"])
def test_v_follows_a_tenfold_drop_in_the_gradients(device, dropping):
    param = torch.zeros(4096, device=device)
    optimizer = AdamW4bit([param], betas=(0.9, 0.99))
    for step in range(1200):
        param.grad = torch.randn_like(param)
        if step >= 300:
            param.grad[dropping] /= 10
        optimizer.step()
    state = optimizer.state[param]
    _, v = codecs.decode("log", state["log_codes"], state["log_scales"])
    assert 0.008 < v[dropping].median() < 0.0125


def test_an_element_stops_moving_once_its_gradients_stop(device):
    gradients = torch.randn(300, 4096, device=device)
    gradients[100:, ::2] = 0
    moves = movement(AdamW4bit, gradients)
    assert not moves[250:, ::2].any()
    assert moves[250:, 1::2].abs().mean() > 1e-4


@pytest.mark.parametrize("case", range(30))
def test_any_range_of_any_strides_reads_and_writes_in_row_major_order(case):
    rng = random.Random(case)
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
    tensor = torch.randn(*shape, 2)[..., 0].permute(rng.sample(range(len(shape)), len(shape)))
    expected = tensor.flatten().clone()
    start, stop = sorted(rng.sample(range(tensor.numel() + 1), 2))
    flat = read_range(tensor, start, stop)
    assert torch.equal(flat, expected[start:stop])
    write_range(tensor, start, flat.neg_())
    expected[start:stop] *= -1
    assert torch.equal(tensor.flatten(), expected)
