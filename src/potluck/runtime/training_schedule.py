"""From a captured step to a schedule for one device, with the CPU for what that device lacks."""

from collections.abc import Collection, Sequence

from potluck.backends.interface import Backend
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.products import tune_products
from potluck.compiler.passes.recompute import recompute
from potluck.compiler.passes.stores import fetching_for_the_host, with_loads, with_stores
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import DoesNotFit, Schedule, assemble
from potluck.devices.sizes import format_size
from potluck.errors import Error
from potluck.ir.graph import Graph, Weight
from potluck.runtime.staging import Slots


def schedule_step(
    graph: Graph,
    gradients: Sequence[Weight],
    adding: Collection[Weight],
    changed: Sequence[Weight],
    slots: Slots,
    machine: Machine,
    halves: bool,
) -> Schedule:
    """The graph is a `Capture`'s. The schedule returns nothing: it stores its results in `slots`."""
    supports = machine.backends[0].supports
    graph = decompose(graph, supports)
    graph = tune_products(graph, halves, supports)
    graph = recompute(graph)
    graph = with_stores(graph, [slots.results, *gradients], adding, changed)
    graph = with_loads(graph, slots.inputs)
    graph = fetching_for_the_host(graph, supports)
    _check_sizes(graph, machine.backends[0])
    schedule = assemble(graph, dict.fromkeys(graph.ops, 0), machine, parallel=True)
    if schedule.excess(machine)[0]:
        raise DoesNotFit(schedule, machine)
    return schedule


def _check_sizes(graph: Graph, backend: Backend) -> None:
    """The device refuses operations on so large a tensor, but a smaller batch serves better than the CPU."""
    for value in (value for op in graph.ops for value in op.outputs):
        if value.nbytes > backend.largest_block or value.numel >= 1 << 31:
            raise Error(
                f"{backend.id} is out of memory: the step needs {format_size(value.nbytes)} in one tensor, "
                "which is more than it allows. Use a smaller batch, or micro_batch_size."
            )
