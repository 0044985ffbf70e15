"""Let a result take the memory of an input: a chain's on CUDA, and an accumulated gradient's on the CPU."""

import itertools
from collections import Counter
from dataclasses import replace

from potluck.backends.interface import Split
from potluck.backends.torch.chains import MIRRORED, add_product, run_chain
from potluck.backends.torch.cuda_quantized import quantized_linear, quantized_linear_backward
from potluck.backends.torch.memory import roots
from potluck.ir.ops import Op, Value, aten

# Their results are dense, and share their memory with nothing that is read later.
_OVERWRITABLE = (aten.mm.default, quantized_linear, quantized_linear_backward, add_product, run_chain)


def with_overwrites(split: Split) -> Split:
    """A chain writes its results over the tensors that it is the last to read."""
    root, ops = roots(split), list(split.ops)
    last: dict[Value, Op | None] = {root.get(value, value): op for op in ops for value in op.inputs}
    last |= {root.get(value, value): None for value in split.outputs}
    own: set[Value] = set()
    for place, op in enumerate(ops):
        if op.target in _OVERWRITABLE or (op.target is aten.view.default and op.args[0] in own):
            own.update(op.outputs)
        # With a sum or a swap, a thread may read what another writes.
        if op.target is not run_chain or op.args[0].sums or MIRRORED in "".join(op.args[0].lines):
            continue
        chain, tensors, numbers = op.args
        bases = [root.get(x, x) for x in tensors]
        dying = {
            i: (x.shape, x.dtype)
            for i, (x, base) in enumerate(zip(tensors, bases, strict=True))
            if x in own and x.shape == chain.shape and last[base] is op and bases.count(base) == 1
        }
        taken: list[int | None] = []
        for out in op.outputs:
            alike = (i for i, form in dying.items() if form == (out.shape, out.dtype) and i not in taken)
            taken.append(next(alike, None))
        ops[place] = replace(op, args=(replace(chain, overwrites=tuple(taken)), tensors, numbers))
    return replace(split, ops=tuple(ops))


def overwritten(split: Split) -> dict[Value, Value]:
    """The results that take an input's memory, each with that input."""
    found = {op.outputs[0]: op.args[0] for op in split.ops if op.target is add_product}
    for op in (op for op in split.ops if op.target is run_chain):
        chain, tensors, _ = op.args
        pairs = zip(op.outputs, chain.overwrites, strict=False)
        found |= {out: tensors[place] for out, place in pairs if place is not None}
    return found


class _Accumulation(Op):
    """An addition to its first argument. A block that does nothing else must still be called."""

    @property
    def written(self) -> tuple[Value, ...]:
        return self.args[:1]


def with_accumulations(split: Split) -> Split:
    sums, ops = accumulations(split), list[Op]()
    for op in split.ops:
        if op.target is aten.copy_.default and op.args[1] in sums:
            add = ops.pop()
            ops.append(_Accumulation(aten.add_.Tensor, add.args, add.kwargs, op.outputs))
        else:
            ops.append(op)
    return replace(split, ops=tuple(ops))


def accumulations(split: Split) -> dict[Value, Value]:
    """Sums that go straight back to their first term, as accumulated gradients do, each with that term."""
    reads = Counter([*split.outputs, *(value for op in split.ops for value in op.inputs)])
    root, found = roots(split), {}
    for add, store in itertools.pairwise(split.ops):
        if add.target is aten.add.Tensor and store.target is aten.copy_.default and len(add.inputs) == 2:
            (home, term), (total,) = add.inputs, add.outputs
            alike = (home.shape, home.dtype) == (total.shape, total.dtype) == (term.shape, term.dtype)
            apart = root.get(term, term) is not root.get(home, home)
            if store.inputs == (home, total) and reads[total] == 1 and alike and apart:
                found[total] = home
    return found
