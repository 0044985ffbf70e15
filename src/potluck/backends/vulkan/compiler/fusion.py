"""From primitives to dispatches.

Each node becomes a term that includes its arguments' terms, so work piles up until something needs it in
memory: a kernel's operand, a value that several kernels share, or a term too large for one program. A matmul
or attention waits likewise, as a storage's `producer`, and takes the term that reads it as its epilogue.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from potluck.backends.vulkan.compiler import kernels
from potluck.backends.vulkan.compiler.attention import Attention
from potluck.backends.vulkan.compiler.dispatch import CODES, OWN_OPERANDS, Dispatch
from potluck.backends.vulkan.compiler.nodes import Node
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.quantized import QuantizedMatvec, UnpackedProduct
from potluck.backends.vulkan.compiler.terms import (
    FETCH,
    INPUT,
    REDUCED,
    Step,
    Term,
    align,
    apply,
    merge,
    offset,
)
from potluck.backends.vulkan.compiler.views import Storage, View, count_of
from potluck.devices.vulkan.adapters import Limits

_FUSING = frozenset({"step", "retype", "reshape", "expand", "move", "reduce"})
_LIGHT_STEPS = 8  # What is worth computing again for each element of a broadcast.
_HEAVY = frozenset(CODES[f"OP_{name}"] for name in ["FETCH", "FMOD", "POW", "SIN", "COS", "ERF", "QUOTIENT"])


def fuse(outputs: Mapping[Node, Sequence[Storage]], writes: Sequence[Node], limits: Limits) -> list[Dispatch]:
    """Dispatches, in a valid order, that store each output and perform the in-place `writes`."""
    nodes = _needed([*outputs, *writes])
    fusion, shared = _Fusion(outputs, limits), _shared(nodes, outputs)
    fusion.seconds = {node.args[0]: node for node in nodes if node.kind == "second"}
    assemblies = {arg: node for node in nodes if node.kind == "assemble" for arg in node.args}
    last_reader = {arg: node for node in nodes for arg in node.args}
    for node in nodes:
        term = fusion.terms[node] = _METHODS[node.kind](fusion, node)
        if node in assemblies:
            fusion.add_piece(assemblies[node], node)
        for storage in outputs.get(node, ()):
            home = View.dense(storage, node.dtype, node.shape)
            if fusion.terms[node].bare != home:
                fusion.write(node, home)
                if node.kind != "input":  # A later write in place must go to the input, not to its copy.
                    fusion.terms[node] = Term.load(home)
        if node in shared and node not in outputs:
            if len(term.steps) > 1:
                fusion.store(node)
            fusion.produce(fusion.terms[node].views)
        for arg in node.args:
            if last_reader[arg] is node:
                fusion.terms.pop(arg, None)
    return fusion.dispatches


def _needed(roots: list[Node]) -> list[Node]:
    found = set(roots)
    while roots:
        for arg in roots.pop().args:
            if arg not in found:
                found.add(arg)
                roots.append(arg)
    return sorted(found, key=operator.attrgetter("serial"))


def _shared(nodes: Sequence[Node], outputs: Mapping[Node, object]) -> set[Node]:
    """The nodes whose value would be computed in more than one dispatch."""
    ends: dict[Node, object] = {node: node for node in outputs}  # What the first such dispatch would write.
    shared = set()
    for node in reversed(nodes):
        end = node if node in shared else ends.get(node, node)
        for place, arg in enumerate(() if node.kind == "second" else node.args):
            own = end if node.kind in _FUSING or (node.kind == "gather" and place > 0) else (node, place)
            if ends.setdefault(arg, own) != own:
                shared.add(arg)
    return shared | {_narrowest(node) for node in shared}


def _narrowest(node: Node) -> Node:
    """The 16-bit result that a node only widens, which is then the one to store. Or else the node."""
    source = node
    while source.kind in ("reshape", "retype") and source.dtype.itemsize > 2:
        source = source.args[0]
    return source if source.kind == "step" and source.is_float and source.dtype.itemsize == 2 else node


class _Fusion:
    def __init__(self, outputs: Mapping[Node, Sequence[Storage]], limits: Limits) -> None:
        self.outputs, self.limits = outputs, limits
        self.terms: dict[Node, Term] = {}  # Of the nodes that something will still read.
        self.dispatches: list[Dispatch] = []
        self.unpacked = Storage(0)  # Quantized weights take turns in it, so it alone is their scratch.
        self.seconds: dict[Node, Node] = {}  # For a kernel, its second result, if that is needed.
        self.promised: dict[
            Node, tuple[View, View]
        ] = {}  # For such a result, the kernel's first, and itself.
        self.assembled: dict[Node, tuple[View, int]] = {}  # Its memory, and the rows written so far.

    def on_input(self, node: Node) -> Term:
        return Term.load(View.dense(node.detail, node.dtype, node.shape))

    def on_constant(self, node: Node) -> Term:
        return Term.constant(node.detail, node.shape)

    def on_position(self, node: Node) -> Term:
        return Term.load(node.detail)

    def on_reshape(self, node: Node) -> Term:
        term = self.terms[node.args[0]]
        return term.reshape(node.shape) or term

    on_retype = on_reshape

    def on_move(self, node: Node) -> Term:
        """`detail` maps a view of the argument to one of the result."""
        return self.shaped(node.args[0]).move(node.detail, node.shape)

    def on_expand(self, node: Node) -> Term:
        (arg,) = node.args
        term = self.terms[arg]
        if term.collapsed and (term.shape, term.space) == (arg.shape, node.shape):
            return term._replace(collapsed=False)
        if len(term.steps) > _LIGHT_STEPS or any(step.op in _HEAVY for step in term.steps):
            self.store(arg)
        return self.shaped(arg).move(lambda view: view.expand(node.shape), node.shape)

    def on_step(self, node: Node) -> Term:
        op, word = node.detail
        return self.combine(node.args, lambda terms: apply(op, terms, word, not node.args[-1].is_float))

    def on_reduce(self, node: Node) -> Term:
        """`detail` is the step that combines two values, and the axes."""
        (arg,), (op, axes, *in_parts) = node.args, node.detail

        def reduced(terms: Sequence[Term]) -> Term | None:
            body = None if in_parts and terms[0].axes else terms[0].conform(Term((), arg.shape, axes))
            return body and apply(REDUCED, [body], op, not arg.is_float)._replace(axes=axes, collapsed=True)

        return self.combine([arg], reduced)

    def on_reduce_parts(self, node: Node) -> Term:
        """`detail` is a reduction's, and then the length of a part. The result is [rows, parts]."""
        term, home = self.on_reduce(node), self.home(node)
        self.produce(term.views)
        program = ShaderProgram(term, home.restride(term.space, [0] * len(term.space)), len(term.steps) - 1)
        self.dispatches.append(kernels.reduction(program, self.limits, node.detail[2], node.shape[1]))
        return Term.load(home)

    def on_gather(self, node: Node) -> Term:
        source = self.view(node.args[0])

        def fetched(indices: Sequence[Term]) -> Term:
            linear, rest = offset(indices, source.strides)
            at = Term.load(linear)
            if rest:
                at = apply(CODES["OP_ADD"], [rest, at]) if any(linear.strides) or linear.offset else rest
            return apply(FETCH, [at], view=source)

        return self.combine(node.args[1:], fetched)

    def on_kernel(self, node: Node) -> Term:
        """`detail` makes the producer from the arguments' views."""
        producer = node.detail(*map(self.view, node.args))
        result = View.dense(storage := Storage(node.numel * node.dtype.itemsize), node.dtype, node.shape)
        if second := self.seconds.get(node):
            self.promised[second] = result, self.home(second)
            producer = producer.with_second(self.promised[second][1])
        storage.producer = producer
        return Term.load(result)

    def on_second(self, node: Node) -> Term:
        """Another result of the kernel that is the argument. It has no epilogue, and the kernel runs now."""
        first, home = self.promised.pop(node)
        if not any(home.storage in dispatch.changes for dispatch in reversed(self.dispatches)):
            self.produce([first])
        return Term.load(home)

    def on_scratch(self, node: Node) -> Term:
        """Memory for one kernel to work in. It starts as the argument, if there is one."""
        home = self.home(node)
        for arg in node.args:
            self.write(arg, home)
        return Term.load(home)

    def on_dense(self, node: Node) -> Term:
        """The argument, for a kernel that takes no strides."""
        return Term.load(self.store(node.args[0], dense=True))

    def on_dispatch(self, node: Node) -> Term:
        """For a kernel with no epilogue. `detail` launches it, from dense arguments and the result's view."""
        inputs, home = [self.store(arg, dense=True) for arg in node.args], self.home(node)
        self.dispatches.append(node.detail(inputs, home, self.limits))
        return Term.load(home)

    def on_scan(self, node: Node) -> Term:
        source, home = self.store(node.args[0], dense=True), self.home(node)
        axis, product = node.detail
        self.dispatches.append(kernels.scan(source, home, axis, product, self.limits))
        return Term.load(home)

    def on_concatenate(self, node: Node) -> Term:
        home, axis, start = self.home(node), node.detail, 0
        for piece in node.args:
            self.write(piece, home.slice(axis, start, piece.shape[axis]), piece_of=node)
            start += piece.shape[axis]
        return Term.load(home)

    def on_assemble(self, node: Node) -> Term:
        """The arguments one after another. Each was written as soon as it was made, and is not kept."""
        return Term.load(self.assembled.pop(node)[0])

    def add_piece(self, whole: Node, piece: Node) -> None:
        home, start = self.assembled.get(whole) or (self.home(whole), 0)
        self.write(piece, home.slice(0, start, piece.shape[0]), piece_of=whole)
        self.assembled[whole], self.terms[piece] = (home, start + piece.shape[0]), Term.load(home)

    def on_scatter(self, node: Node) -> Term:
        home = self.home(node)
        self.write(node.args[0], home)
        return self.scatter(node, home)

    def on_update(self, node: Node) -> Term:
        return self.scatter(node, self.claim(node.args[0]))

    def on_overwrite(self, node: Node) -> Term:
        home = self.claim(node.args[0])
        self.write(node.args[1], home)
        return Term.load(home)

    def scatter(self, node: Node, home: View) -> Term:
        programs = []

        def scattered(terms: Sequence[Term]) -> Term | None:
            if any(term.axes for term in terms):
                return None
            linear, rest = offset(terms[1:], home.strides)
            term, (result, target) = merge([terms[0], rest or Term.constant(0, linear.shape)])
            programs.append(
                ShaderProgram(
                    term, linear._replace(storage=home.storage, dtype=home.dtype), result, target, node.detail
                )
            )
            return term

        self.combine(node.args[1:], scattered)
        self.emit(programs[-1])
        return Term.load(home)

    def claim(self, base: Node) -> View:
        """The memory of a tensor about to change, once nothing still waits to read its old values."""
        home = self.view(base)
        assert home.is_dense and home.storage, "only a whole input can change in place"
        for node, term in list(self.terms.items()):
            for view in term.views:
                producer = view.storage and view.storage.producer
                if producer and any(operand.storage is home.storage for operand in producer.operands):
                    self.produce([view])
            if node is not base and any(view.storage is home.storage for view in term.views):
                self.copy(node)
        return home

    def combine(self, args: Sequence[Node], build: Callable[[Sequence[Term]], Term | None]) -> Term:
        """Build a term from the arguments' terms, storing the largest of them until it can be built."""
        unstored = None
        while True:
            terms = align([self.terms[each] for each in args], args[0].shape)
            if terms and (term := build(terms)) and term.fits:
                return term
            if unstored is None:
                unstored = sorted(args, key=lambda arg: -len(self.terms[arg].steps))
            assert unstored, "dense arguments always combine"
            self.store(unstored.pop(0), dense=True)

    def shaped(self, node: Node) -> Term:
        """The node's term, with no reduction, over the node's own shape."""
        term = self.terms[node]
        return (not term.axes and term.reshape(node.shape)) or Term.load(self.store(node, dense=True))

    def view(self, node: Node) -> View:
        """The node in memory, with any strides."""
        bare = self.terms[node].bare
        if bare and not bare.reshape(node.shape):  # A kernel that has yet to run can then write it in order.
            return self.store(node, dense=True)
        return self.store(node).reshape(node.shape) or self.store(node, dense=True)

    def store(self, node: Node, dense: bool = False) -> View:
        term = self.terms[node]
        view = term.bare
        if view and view.storage and (not dense or (view.is_dense and view.dtype == node.dtype)):
            self.produce([view])
            view = view.reshape(node.shape) or view
            self.terms[node] = Term.load(view)
            return view
        if not dense and not term.axes:  # Axes along which nothing varies are stored once.
            strides = [step.view.strides for step in term.steps if step.view and step.op == INPUT]
            shape = tuple(
                size if any(own[axis] for own in strides) else 1 for axis, size in enumerate(term.space)
            )
            if shape != term.space:
                view = View.dense(Storage(count_of(shape) * node.dtype.itemsize), node.dtype, shape)
                self.emit(
                    ShaderProgram(
                        term.move(lambda v: v.restride(shape, v.strides), shape), view, len(term.steps) - 1
                    )
                )
                self.terms[node] = Term.load(view.expand(term.space))
                return view.expand(term.space)
        return self.copy(node)

    def copy(self, node: Node) -> View:
        view = View.dense(Storage(node.count * node.dtype.itemsize), node.dtype, node.shape)
        self.write(node, view)
        self.terms[node] = Term.load(view)
        return view

    def home(self, node: Node) -> View:
        storage = self.outputs[node][0] if node in self.outputs else Storage(node.count * node.dtype.itemsize)
        return View.dense(storage, node.dtype, node.shape)

    def write(self, node: Node, target: View, piece_of: object = None) -> None:
        term = self.terms[node]
        output = target.reshape(term.shape)
        if output is None:
            term, output = self.shaped(node), target
        self.emit(ShaderProgram(term, output.expand(term.space), len(term.steps) - 1, piece_of=piece_of))

    def produce(self, views: Sequence[View]) -> None:
        """Run the kernels that these views are waiting for, with no epilogue."""
        for view in views:
            if view.storage and (producer := view.storage.producer):
                view.storage.producer = None
                whole = View.dense(view.storage, view.dtype, (view.storage.nbytes // view.dtype.itemsize,))
                self.launch(producer, ShaderProgram(Term((Step(CODES["OP_GIVEN"]),), whole.shape), whole, 0))

    def launch(self, producer: Any, epilogue: ShaderProgram) -> None:
        if isinstance(producer, UnpackedProduct):
            unpacking, producer = producer.prepare(self.unpacked, self.limits)
            self.dispatches.append(unpacking)
        self.dispatches.append(producer.launch(epilogue, self.limits))

    def emit(self, program: ShaderProgram) -> None:
        term = program.term
        waiting = {view.storage for view in term.views if view.storage and view.storage.producer}
        if sum(isinstance(storage.producer, QuantizedMatvec) for storage in waiting) > 1:
            # They run side by side, as an MLP's gate and its input do. An epilogue would put them in turn.
            self.produce(term.views)
        for index in () if term.axes else range(len(term.steps) - 1, -1, -1):
            step = term.steps[index]
            if not (step.view and (storage := step.view.storage) and storage.producer and step.op == INPUT):
                continue
            # An epilogue must read each of the kernel's results exactly once, in any order.
            order = sorted(range(len(term.space)), key=step.view.strides.__getitem__, reverse=True)
            once = (
                step.view.permute(order).is_dense
                and count_of(term.space) * step.view.dtype.itemsize == storage.nbytes
            )
            places = len(term.views) - 1 + max(len(storage.producer.operands) - OWN_OPERANDS, 0)
            alone = sum(view.storage is storage for view in term.views) == 1
            slowed = isinstance(storage.producer, Attention) and storage.producer.is_slowed_by_loads(
                self.limits
            )
            if once and alone and places <= CODES["MAX_INPUTS"] and not (slowed and term.views[1:]):
                term = term._replace(
                    steps=(*term.steps[:index], Step(CODES["OP_GIVEN"]), *term.steps[index + 1 :])
                )
                self.produce(term.views)
                self.launch(storage.producer, replace(program, term=term).permute(order))
                return
        self.produce(term.views)
        self.dispatches.append(
            (kernels.reduction if term.axes else kernels.elementwise)(program, self.limits)
        )


_METHODS = {name[3:]: method for name, method in vars(_Fusion).items() if name.startswith("on_")}
