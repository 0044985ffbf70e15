"""Keep one stage of a call within its device's limit, with the remedies of training and in their order.

Those are to compute activations again, to stream frozen weights and then activations, and at last to leave
the trained weights on the host. The first is chosen for each call. What is streamed stays so, or each change
of shape would load the weights again.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from potluck.autograd.device import Device
from potluck.autograd.mirror import Mirror
from potluck.autograd.mirrors import Mirrors
from potluck.compiler.call_stages import Piece
from potluck.compiler.calls import Passes, compile_call
from potluck.compiler.passes.training.dropping import LEVELS
from potluck.compiler.planning.budget import Cost, least_level
from potluck.compiler.planning.schedule import Streamed
from potluck.compiler.planning.streaming import Streamer, host_bytes
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.ir.graph import Weight
from potluck.ir.symbols import Binding
from potluck.training.planning.host import check_host

_LEVELS = range(0, LEVELS + 1, 2)


def fitted(
    mirrors: Mirrors,
    piece: Piece,
    binding: Binding,
    repeated: Mapping[Weight, Weight] | None,
    fuses_attention: bool,
) -> Passes:
    """The device then holds the state that the passes need. If nothing fits, nothing changes."""
    device, own = mirrors.stages.devices[piece.stage], mirrors.by_weight
    state = [own[weight] for weight in piece.read if weight.is_cache]
    movable = [mirror for mirror in state if not mirror.is_buffer and mirror.weight not in piece.changed]
    levels, needs = _LEVELS if piece.capture.signature.seeded else (0,), []
    for on_host in dict.fromkeys([device.on_host, device.may_stream and bool(movable or device.on_host)]):
        evicts = on_host and not device.on_host
        away = {mirror for mirror in movable if on_host and (evicts or not mirror.held)}
        staying = [mirror for mirror in state if mirror not in away]
        keys = (*piece.stored, *(key for key in piece.returned if on_host and type(key) is Weight))
        gradients = [own[weight].gradient for weight in keys]
        missing = [m.weight for m in staying if not m.held or (evicts and not m.is_buffer)]
        missing += [gradient.weight for gradient in gradients if not (on_host or gradient.held)]
        room = device.budget - device.size_of(missing) + (device.trained_bytes if evicts else 0)
        targets = [gradient.weight for gradient in gradients]
        compile = functools.partial(
            compile_call, piece, binding, device.machine, targets, on_host, repeated, fuses_attention
        )
        hosted = [*(mirror.weight for mirror in away), *(targets if on_host else ())]
        passes = _within(device, room, compile, levels, hosted, targets if on_host else ())
        if passes.nbytes <= room:
            _admit(mirrors, device, passes, evicts, away)
            mirrors.hold(device, staying)
            mirrors.gradients[device].hold(() if on_host else gradients)
            return replace(passes, revision=device.revision)
        needs.append(device.limit - room + passes.nbytes)
    raise OutOfMemory(
        f"{device.backend.id} is out of memory: the call needs {format_size(min(needs))}, and the limit is "
        f"{format_size(device.limit)}. Raise memory=, add a device, or use a smaller batch and accumulate "
        "gradients."
    )


def _within(
    device: Device,
    room: int,
    compile: Callable[[int, bool], Passes],
    levels: Sequence[int],
    hosted: Sequence[Weight],
    blank: Sequence[Weight],
) -> Passes:
    """With the least of each remedy that fits the room, or else with all."""
    compile = functools.cache(compile)

    def streaming(level: int, more: bool) -> Passes:
        passes = compile(level, True)
        streamer = Streamer(passes.schedule, 0, device.backend, {*blank})
        frozen = streamer.frozen_weights()
        always = [*hosted, *(weight for weight in frozen if weight.source in device.streamed)]
        if not more:
            return replace(passes, schedule=streamer.schedule(always))
        others, saved = [w for w in frozen if w.source not in device.streamed], streamer.activations()
        order: list[Streamed] = [*saved, *others] if device.streamed else [*others, *saved]
        schedule = streamer.least(always, order, lambda each: replace(passes, schedule=each).nbytes <= room)
        return replace(passes, schedule=schedule)

    if device.streamed:  # Then there is no room to spare for activations.
        return streaming(levels[-1], True)
    at = functools.cache(lambda level: streaming(level, False) if hosted else compile(level, False))
    if (level := least_level(lambda level: Cost(at(level).nbytes, 0, 0), levels, room)) is not None:
        return at(level)
    return streaming(levels[-1], True) if device.may_stream else at(levels[-1])


def _admit(mirrors: Mirrors, device: Device, passes: Passes, evicts: bool, away: set[Mirror]) -> None:
    if not passes.schedule.traffic:
        return
    gradients = sum(weight.nbytes for weight in passes.hosted)
    check_host(device.backend.id, host_bytes(passes.schedule, device.backend) + gradients, bool(away))
    if evicts:
        mirrors.evict(device)
    device.memory.on_host |= {mirror.weight: mirror.alias for mirror in away}
    streamed = {
        weight.source for weight in passes.schedule.memory[0].streamed.values() if not weight.is_cache
    }
    if not (device.streams or device.on_host):
        warnings.warn(
            f"The model does not fit in the {format_size(device.limit)} of {device.backend.id}, so weights "
            "or activations are streamed from the host, which is slower.",
            stacklevel=1,
        )
    device.streams = True
    if not streamed <= device.streamed:
        device.streamed |= streamed
        device.revision += 1
