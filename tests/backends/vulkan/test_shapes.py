import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, execute, rand, record

import potluck
from potluck.backends.interface import Split
from potluck.ir.ops import Op, Value, aten

REARRANGEMENTS = {
    "transposed reshape": lambda x: x.transpose(0, 2).reshape(6, -1)[1:, ::3],
    "select and expand": lambda x: x[-1, :, 2][None].expand(3, 5),
    "unaligned slice": lambda x: x.flatten()[1:17],
    "empty slice": lambda x: (x[:, 3:3], torch.cat([x[:, :0], x], 1)),
    "flip": lambda x: x.flip(0, -1),
    "repeat": lambda x: x[0].repeat(2, 1, 3),
    "halves": lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1) * x,
    "cat": lambda x: torch.cat([x, x[:, :2] * 2, x[:, 1:2]], 1).transpose(0, 1),
    "stack": lambda x: torch.stack([x, x + 1, x], -1),
    "pad": lambda x: F.pad(x, (1, 2, -1, 3), value=7),
    "reflect": lambda x: F.pad(x, (2, 1), mode="reflect"),
    "roll": lambda x: x.roll(2, 1),
    "triangles": lambda x: (x.tril(1), x.triu(-2)),
    "slice_scatter": lambda x: x.slice_scatter(x[:, :2] + 1, 1, 1, 5, 2),
    "select_scatter": lambda x: x.select_scatter(x[..., 0], 2, -1),
    "factories": lambda x: (
        torch.arange(9, -4, -3),
        torch.arange(0.5, 3, 0.25),
        torch.full_like(x, 3),
        torch.scalar_tensor(2),
    ),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_rearranging(vulkan, name, dtype):
    compare(vulkan, REARRANGEMENTS[name], rand(4, 5, 6, dtype=dtype), tolerance=0)


INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x.flatten(1)[:, :28]),
    "index_select": lambda x, i: x.transpose(0, 1).index_select(2, i[0]),
    "no index": lambda x, i: x[i[:0]],
    "negative": lambda x, i: x[:, i - 4],
    "neighbours": lambda x, i: x[:, i, i[0]],
    "apart": lambda x, i: x[i[:, :1], :, i[0]],
    "every axis": lambda x, i: x[i, i.int(), i],
    "gather": lambda x, i: x.gather(1, i[None].expand(3, 2, 3)),
    "index_put": lambda x, i: x.index_put((i[0], i[1]), x[0, 0]),
    "accumulate": lambda x, i: x.index_put((i,), x[1], accumulate=True),
    "index_copy": lambda x, i: x.index_copy(1, i[0], x[:, 2:] * 2),
    "scatter": lambda x, i: (x.scatter(2, i[None], x), x.scatter(2, i[None], 5.0)),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None].expand(4, 2, 3), x),
    "upsample": lambda x, i: F.interpolate(x[None].float(), scale_factor=2),
}
INDICES = torch.tensor([[3, 0, 2], [2, 1, 0]])


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_indexing(vulkan, name, dtype):
    compare(vulkan, INDEXING[name], rand(4, 5, 6, dtype=dtype), INDICES)


@pytest.mark.parametrize("name", ["embedding", "neighbours", "gather", "index_copy", "scatter_add"])
@pytest.mark.parametrize("bad", [6, -7, 1 << 32])
def test_a_bad_index_is_an_error_and_the_next_call_works(vulkan, name, bad):
    x, wrong = rand(4, 5, 6), INDICES.clone()
    wrong[0, 1] = bad
    split, _ = record(INDEXING[name], [x, INDICES], vulkan.limits)
    with pytest.raises(IndexError, match="out of range on vulkan:0") as caught:
        execute(vulkan, vulkan.lower(split), [x, wrong])
    assert isinstance(caught.value, potluck.Error)
    compare(vulkan, INDEXING[name], x, INDICES)


def test_a_cache_changes_in_place_after_its_old_values_are_read(vulkan):
    def value(*shape, dtype=torch.float32):
        return Value("v", shape, dtype)

    cache, places, new, weight = value(2, 6, 4), value(2, dtype=torch.int64), value(2, 2, 4), value(4, 4)
    doubled, projected, updated, total, result = (value(2, 6, 4) for _ in range(5))
    ops = (
        Op(aten.mul.Tensor, (cache, 2), {}, (doubled,)),
        Op(aten.linear.default, (cache, weight), {}, (projected,)),
        Op(aten.index_copy_.default, (cache, 1, places, new), {}, (updated,)),
        Op(aten.add.Tensor, (doubled, projected), {}, (total,)),
        Op(aten.add.Tensor, (total, updated), {}, (result,)),
    )
    inputs = old, at, rows, w = rand(2, 6, 4), torch.tensor([4, 1]), rand(2, 2, 4), rand(4, 4)
    output, after, *_ = execute(
        vulkan, vulkan.lower(Split(ops, (cache, places, new, weight), (result,))), inputs
    )
    assert torch.equal(after, old.index_copy(1, at, rows))
    torch.testing.assert_close(output, old * 2 + old @ w.T + after)


def test_a_tensor_can_be_overwritten_with_its_own_transpose(vulkan):
    x, turned, written = (Value("v", (40, 40), torch.float32) for _ in range(3))
    ops = (
        Op(aten.permute.default, (x, [1, 0]), {}, (turned,)),
        Op(aten.copy_.default, (x, turned), {}, (written,)),
    )
    (after,) = execute(vulkan, vulkan.lower(Split(ops, (x,), ())), [rand(40, 40)])
    assert torch.equal(after, rand(40, 40).T)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3,), torch.float64), ((3,), torch.complex64), ((2,) * 7, torch.float32), ((1 << 31,), torch.int8)],
)
def test_what_the_shaders_cannot_hold_is_refused(vulkan, shape, dtype):
    assert not vulkan.supports(
        Op(aten.neg.default, (Value("x", shape, dtype),), {}, (Value("y", shape, dtype),))
    )
