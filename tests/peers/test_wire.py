import math
import random
import struct
from pathlib import Path

import pytest
import torch

from potluck.peers.algorithm import kernels
from potluck.peers.algorithm.codecs import BLOCK, SLICE, Plain, Quantised
from potluck.peers.protocol.wire import (
    CHUNK,
    PROTOCOL,
    BadMessage,
    Incompatible,
    Kind,
    Message,
    Parser,
    frame,
)

CPU = torch.device("cpu")
STORED = Path(__file__).parent / "stored"


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("size", [0, 1, CHUNK - 28, CHUNK - 27, 2 * CHUNK + 5])
@pytest.mark.parametrize("text", [0, 10, CHUNK - 36, CHUNK + 9])
def test_a_message_survives_its_chunks(size, text):
    sent = Message(Kind.STATE, 7, {"k": "v" * text} if text else {}, noise(size))
    chunks, parser = list(frame(sent, 0).chunks()), Parser(size)
    *early, got = map(parser.feed, chunks)
    assert not any(early) and all(0 < len(chunk) <= CHUNK for chunk in chunks)
    assert (got.kind, got.step, got.fields) == (Kind.STATE, 7, sent.fields)
    assert torch.equal(got.payload, sent.payload)


def test_a_header_can_announce_more_than_4_gib():
    parser = Parser(2**33)  # The buffer is reserved but never touched.
    assert (
        parser.feed(struct.pack("<2sBBIQIQ", b"PL", PROTOCOL, Kind.STATE, 0, 0, 0, 2**32 + 1) + b"x") is None
    )
    assert parser.midway


def one_chunk(sequence=0, size=16):
    return next(frame(Message(Kind.UPDATE, 1, {"a": 1}, noise(size)), sequence).chunks())


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([one_chunk(size=17)], "oversized"),
        ([one_chunk() + b"x"], "oversized"),
        ([one_chunk()[:20]], "truncated"),
        ([one_chunk()[:-1], b""], "truncated"),
        ([one_chunk(), one_chunk()], "repeated"),
        ([b"GET / HTTP/1.1" * 3], "not a potluck message"),
        ([one_chunk().replace(b'{"a":1}', b"[1,2,3]")], "not a JSON object"),
        ([struct.pack("<2sBBIQIQ", b"PL", PROTOCOL, 1, 0, 0, 10**5, 0) + b"[" * 10**5], "not a JSON object"),
    ],
)
def test_the_parser_says_what_is_wrong(chunks, reason):
    parser = Parser(16)
    with pytest.raises(BadMessage, match=reason):
        for chunk in chunks:
            parser.feed(chunk)


def test_fuzzed_input_gives_a_finite_update_or_a_refusal_and_nothing_else():
    draw, outcomes = random.Random(0), {"refused": 0, "applied": 0}
    codecs = [Quantised(bits, 70, torch.float32, CPU) for bits in (4, 8)]
    codecs.append(Plain([(torch.bfloat16, 3), (torch.float32, 67)], torch.float32, CPU))
    payloads = [codec.publish(torch.linspace(-3, 3, 70), None)[0] for codec in codecs]
    for _ in range(6000):
        codec, payload = draw.choice(list(zip(codecs, payloads, strict=True)))
        data = bytearray(next(frame(Message(Kind.UPDATE, 1, {"a": [1.5, "b"]}, payload), 0).chunks()))
        for _ in range(draw.randint(1, 4)):
            at, length = draw.randrange(len(data)), draw.choice([1, 1, 1, 2, 8])
            data[at : at + length] = draw.choice(
                [draw.randbytes(length), b"\xff" * length, b"\x7f" * length, b""]
            )
        cut, parser = draw.randint(0, len(data)), Parser(codec.size)
        try:
            for chunk in filter(None, (data[:cut], data[cut:])):
                if message := parser.feed(bytes(chunk)):
                    codec.check(message.payload)
                    assert codec.apply(message.payload, None).isfinite().all()
                    outcomes["applied"] += 1
        except BadMessage:
            outcomes["refused"] += 1
    assert min(outcomes.values()) > 500


def reference_quantise(gap, bits):
    """The quantiser, one block at a time."""
    top, parts = 2 ** (bits - 1) - 1, []
    for block in gap.split(BLOCK):
        scale = (block.abs().max() * ((1 + 2**-8) / top)).clamp(min=2.0**-126).bfloat16().to(gap.dtype)
        parts.append((block / scale).round() * scale)
        assert (block / scale).round().abs().max() <= top
    return torch.cat(parts)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [1, 64, 65, 1000, SLICE + 3])
def test_the_quantiser_equals_its_reference_and_its_copy_closes_in(bits, dtype, length):
    generator = torch.Generator().manual_seed(length)
    value = torch.randn(length, generator=generator, dtype=dtype) * torch.logspace(
        -20, 20, length, dtype=dtype
    )
    value[64:128] = 0
    codec = Quantised(bits, length, dtype, CPU)
    payload, mine = codec.publish(value, None)
    codec.check(payload)
    assert len(payload) == -(-length // 64) * (2 + 8 * bits)
    copy = codec.apply(payload, None)
    assert torch.equal(copy, reference_quantise(value, bits))
    for _ in range(4):
        payload, mine = codec.publish(value, mine)
        copy = codec.apply(payload, copy)
        assert torch.equal(mine, copy)
    assert (copy - value).abs().max() <= 2e-6 * value.abs().max()


def awkward(length, seed):
    """Values of every size, zero blocks, subnormal blocks, and ties."""
    generator = torch.Generator().manual_seed(seed)
    value = torch.randn(length, generator=generator) * torch.logspace(-44, 30, length)
    value[64:128] = 0
    value[128:192] = (torch.arange(64.0) % 14 / 2)[: max(0, length - 128)]
    value[128:129] = 7 / (1 + 2**-8)
    return value


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_kernel_and_torch_send_the_same_bytes_and_keep_the_same_copies(bits, device, monkeypatch):
    assert kernels.serve(torch.float32, CPU)

    def history(device):
        seen = []
        for length in (1, 63, 64, 65, 5000):
            codec, mine, theirs = Quantised(bits, length, torch.float32, torch.device(device)), None, None
            for seed in (0, 0, 1):
                payload, mine = codec.publish(awkward(length, seed).to(device), mine)
                theirs = codec.apply(payload, theirs)
                assert torch.equal(mine, theirs)
                seen += [payload, theirs.cpu().clone()]
        return seen

    fused = history("cpu")
    monkeypatch.setattr(kernels, "serve", lambda dtype, device: False)
    torch.testing.assert_close(history(device), fused, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf, 3e38])
def test_a_value_that_cannot_be_sent_fails_the_senders_own_check(bad, dtype):
    value = torch.ones(100, dtype=dtype)
    value[70] = bad
    codec = Quantised(4, 100, dtype, CPU)
    with pytest.raises(BadMessage, match="non-finite"):
        codec.check(codec.publish(value, None)[0])


def test_without_the_kernel_peers_say_so(monkeypatch):
    monkeypatch.setattr("potluck.devices.kernels.find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="Install a C compiler"):
        assert kernels._library.__wrapped__() is None


def test_plain_payloads_keep_each_parameters_dtype():
    codec = Plain([(torch.bfloat16, 3), (torch.float64, 2), (torch.float16, 1)], torch.float64, CPU)
    value = torch.tensor([1, 2, 1 / 3, 1 / 3, 5, 1 / 3], dtype=torch.float64)
    payload = codec.encode(value)
    assert len(payload) == 24
    assert codec.apply(payload).tolist() == [
        1,
        2,
        value[2].bfloat16().item(),
        1 / 3,
        5,
        value[5].half().item(),
    ]


def test_a_site_on_protocol_1_is_to_upgrade():
    with pytest.raises(Incompatible, match="is 1 there and 2 here, so upgrade potluck there"):
        Parser(1000).feed((STORED / "update-v1.bin").read_bytes())


def test_an_update_of_protocol_2_reads_and_writes_as_it_did():
    stored, value = (STORED / "update-v2.bin").read_bytes(), torch.linspace(-7, 7, 70)
    codec = Quantised(4, 70, torch.float32, CPU)
    message = Parser(codec.size).feed(stored)
    assert (message.kind, message.step) == (Kind.UPDATE, 3)
    assert (codec.apply(message.payload, None) - value).abs().max() < 0.51
    assert next(frame(Message(Kind.UPDATE, 3, payload=codec.publish(value, None)[0]), 0).chunks()) == stored
