"""Let a GPU compute with the weights that the CPU holds, where a call has enough rows to pay for the copies.

The weights keep their home, so a call of few rows, such as a step of decoding, still runs them on the CPU.
"""

from dataclasses import replace

from potluck.compiler.passes.fold import base_of, free_and_fixed
from potluck.compiler.passes.sections import in_sections
from potluck.compiler.planning import cost
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Problem, settle
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.compiler.planning.streaming import Streamer, call_seconds
from potluck.devices.sizes import format_size
from potluck.ir.graph import Weight

_WORTH_STREAMING = 0.8  # Estimates are rough, so streaming must promise this part of the time.


def streamed_if_faster(placed: Schedule, problem: Problem, makes_room: bool) -> Schedule:
    """For one GPU beside the CPU. If it `makes_room`, the GPU's last weights may move to the CPU as well."""
    machine, homes = problem.machine, placed.homes()
    if problem.pins or machine.asked != 2 or machine.ids[:2].count("cpu") != 1:
        return placed
    cpu, gpu = machine.fallback, 1 - machine.fallback
    on_cpu = [weight for weight, devices in homes.items() if devices == [cpu] and not weight.is_cache]
    if not on_cpu or (paying := _paying(problem, cpu, gpu)).isdisjoint(on_cpu):
        return placed
    lent = {weight for weight in on_cpu if weight in paying or len(weight.shape) < 2}
    graph, cuts = in_sections(problem.graph, {v for v, w in problem.graph.weights.items() if not w.is_cache})
    moved = replace(problem, graph=graph, homes=homes | {weight: [gpu] for weight in lent})
    whole = assemble(
        graph, settle(moved, dict.fromkeys(graph.ops, gpu)), machine, problem.parallel, cuts=cuts
    )
    if any(devices != homes.get(weight) for weight, devices in whole.homes().items() if weight.is_cache):
        return placed
    held = whole.memory[gpu].weights
    spare = [weight for weight in reversed([*held]) if makes_room and weight in paying and weight not in lent]
    streamer = Streamer(whole, gpu, machine.backends[gpu])
    streamed = _at_home(streamer.least(lent, spare, lambda each: not each.excess(machine)[gpu]), cpu, gpu)
    faster = call_seconds(streamed, machine, machine.rates) < _WORTH_STREAMING * call_seconds(
        placed, machine, machine.rates
    )
    return streamed if faster and not any(streamed.excess(machine)) else placed


def _paying(problem: Problem, cpu: int, gpu: int) -> set[Weight]:
    """The matrices whose readers save more time on the GPU than it takes to copy them there."""
    graph, rates = problem.graph, problem.machine.rates
    saved = {v: -v.nbytes / rates[gpu].streaming for v, w in graph.weights.items() if not w.is_cache}
    views, ops = free_and_fixed(graph)
    for op in ops:
        for base in {base_of(value, views) for value in op.inputs}:
            if base and base in saved and len(base.shape) > 1 and problem.machine.supports(op, gpu):
                saved[base] += cost.seconds(op, rates[cpu]) - cost.seconds(op, rates[gpu])
    return {graph.weights[value] for value, gain in saved.items() if gain > 0}


def _at_home(schedule: Schedule, cpu: int, gpu: int) -> Schedule:
    """The CPU holds what the GPU streams, although it does not compute with it."""
    memory, streamed = list(schedule.memory), schedule.memory[gpu].streamed
    weights = {**memory[cpu].weights, **{weight: weight.nbytes for weight in streamed.values()}}
    memory[cpu] = replace(memory[cpu], weights=weights, stored={**memory[cpu].stored, **streamed})
    return replace(schedule, memory=memory)


def streaming_notes(schedule: Schedule, machine: Machine) -> list[str]:
    return [
        f"For many tokens at once, {machine.ids[device]} streams {format_size(nbytes)} of the CPU's weights, "
        f"in {1e3 * nbytes / machine.rates[device].streaming:.3g} ms a call."
        for device, memory in enumerate(schedule.memory)
        if (nbytes := sum(int(weight.nbytes) for weight in {*memory.streamed.values()}))
    ]
