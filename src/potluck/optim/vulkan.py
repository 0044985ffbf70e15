"""AdamW4bit's step on a Vulkan device, which keeps the state. The shaders are the Vulkan backend's."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from potluck.backends.interface import Region, Replay
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.dispatch import CODES, TYPES, Kernel
from potluck.backends.vulkan.kernels import fitting_threads
from potluck.backends.vulkan.storage import Launch, allocate_regions, free_regions, read_into, record
from potluck.optim.codecs import BLOCK
from potluck.optim.noise import salt
from potluck.optim.saved import check_options
from potluck.optim.state import KEYS, fitted, form_of
from potluck.optim.work import RULE, Rule, pack_rules

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ROW = struct.Struct("=4Q6I")  # As in adamw.glsl, and so are the places that follow.
_ROWS, _OWNERS, _RULES, _SUMS, _FACTOR = range(5)
_CLIPPING = struct.Struct("=2f")  # The scale and the largest norm, ahead of the rules.
_THREADS, _LANES, _NORM_TILE = 128, 16, 16384

Groups = Sequence[Mapping[str, Any]]


@dataclass
class _State:
    form: str
    step: int
    regions: Sequence[Region]
    like: Sequence[Tensor]  # On the meta device.


@dataclass
class _Plan:
    fingerprint: Any
    replay: Replay
    regions: Sequence[Region]  # The rules come first.
    states: Sequence[_State]
    rules: Sequence[tuple[int, _State]]  # Each rule's group, and a state that follows it.


class VulkanAdamW:
    """Parameters are named by their tensors on the host, whose values are never read."""

    def __init__(self, backend: VulkanBackend) -> None:
        self._backend = backend
        self._states: dict[Tensor, _State] = {}
        self._plan: _Plan | None = None

    def step(
        self,
        groups: Groups,
        places: Mapping[Tensor, tuple[Region, Region]],
        scale: float = 1.0,
        max_norm: float | None = None,
    ) -> None:
        """Queue a step of the parameters whose values and gradients are in `places`, from `allocate_regions`.

        The gradients count as multiplied by `scale`, and then as clipped to `max_norm`.
        """
        if not places:
            return
        fingerprint = (places, max_norm is None, [(len(group["params"]), group["codes"]) for group in groups])
        if (
            self._plan is None
            or self._plan.fingerprint[0] is not places
            or self._plan.fingerprint != fingerprint
        ):
            self._drop_plan()
            self._plan = self._prepare(groups, places, max_norm is not None, fingerprint)
        plan = self._plan
        rules = [Rule.of(groups[group], state.step + 1) for group, state in plan.rules]
        packed = bytearray(_CLIPPING.pack(scale, max_norm or 0) + pack_rules(rules))
        self._backend.upload(plan.regions[0], torch.frombuffer(packed, dtype=torch.uint8))
        plan.replay()
        for state in plan.states:
            state.step += 1

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        """As `AdamW4bit.state` holds it."""
        result: dict[Tensor, dict[str, Any]] = {}
        for param, state in self._states.items():
            tensors = [torch.empty_like(like, device="cpu") for like in state.like]
            read_into(self._backend, zip(state.regions, tensors, strict=True))
            result[param] = {"step": state.step, **dict(zip(KEYS[state.form], tensors, strict=True))}
        return result

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Replace all state with what `AdamW4bit.load_state_dict` has left in its `state`."""
        self.close()
        self._admit({param: state for param, state in states.items() if state})

    def state_bytes(self) -> int:
        return sum(region.nbytes for state in self._states.values() for region in state.regions)

    def close(self) -> None:
        self._drop_plan()
        free_regions(self._backend, (region for state in self._states.values() for region in state.regions))
        self._states = {}

    def _drop_plan(self) -> None:
        if plan := self._plan:
            self._plan = None
            plan.replay.close()
            free_regions(self._backend, plan.regions)

    def _admit(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        forms = [next(form for form, keys in KEYS.items() if keys[0] in state) for state in states.values()]
        pairs = [
            [state[key] for key in KEYS[form]] for state, form in zip(states.values(), forms, strict=True)
        ]
        regions = iter(allocate_regions(self._backend, [tensor.nbytes for pair in pairs for tensor in pair]))
        for (param, state), form, pair in zip(states.items(), forms, pairs, strict=True):
            own = [next(regions) for _ in pair]
            for region, tensor in zip(own, pair, strict=True):
                self._backend.upload(region, tensor.cpu())
            self._states[param] = _State(
                form, int(state["step"]), own, [tensor.to("meta") for tensor in pair]
            )
        self._backend.synchronize()

    def _prepare(
        self, groups: Groups, places: Mapping[Tensor, tuple[Region, Region]], clips: bool, fingerprint: Any
    ) -> _Plan:
        listed = [(index, param) for index, group in enumerate(groups) for param in group["params"]]
        stepping = {p: (i, position) for position, (i, p) in enumerate(listed) if p in places and p.numel()}
        for group in groups:
            check_options(group)
        forms = {param: form_of(param, groups[i]["codes"]) for param, (i, _) in stepping.items()}

        def fit(param: Tensor, state: Mapping[str, Any]) -> Mapping[str, Any]:
            return fitted(state, param, forms[param], stepping[param][1], copy=False)

        if any(param in self._states and self._states[param].form != form for param, form in forms.items()):
            self.upload_state({p: fit(p, s) if p in forms else s for p, s in self.download_state().items()})
        self._admit({param: fit(param, {}) for param in stepping if param not in self._states})

        rules: dict[tuple[int, int], tuple[int, _State]] = {}
        updates: dict[tuple[torch.dtype, str], list[list[int]]] = {}
        for param, (group, position) in stepping.items():
            state = self._states[param]
            rule, _ = rules.setdefault((group, state.step), (len(rules), state))
            addresses = map(_address, (*places[param], *state.regions))
            row = [*addresses, param.numel(), salt(position), rule, state.form == "fp32"]
            updates.setdefault((param.dtype, groups[group]["codes"]), []).append(row)
        # As in clip_grad_norm_, a gradient counts even if the optimizer was not given its parameter.
        norms: dict[torch.dtype, list[list[int]]] = {}
        for param, (_, grad) in places.items() if clips else ():
            norms.setdefault(param.dtype, []).append([0, _address(grad), 0, 0, param.numel(), 0, 0, 0])
        replay, regions = self._record(updates, norms, len(rules))
        followers = [(group, state) for (group, _), (_, state) in rules.items()]
        return _Plan(fingerprint, replay, regions, [self._states[param] for param in stepping], followers)

    def _record(
        self,
        updates: Mapping[tuple[torch.dtype, str], Sequence[Sequence[int]]],
        norms: Mapping[torch.dtype, Sequence[Sequence[int]]],
        rules: int,
    ) -> tuple[Replay, list[Region]]:
        limits = self._backend.limits
        threads, lanes = fitting_threads(_THREADS, limits), min(_LANES, limits.subgroup)
        tile = threads // lanes * BLOCK
        tables = [_table(rows, tile) for rows in updates.values()]
        tables += [_table(rows, _NORM_TILE) for rows in norms.values()]
        sums = sum(len(owners) for _, owners in tables[len(updates) :])
        sizes = [
            _CLIPPING.size + rules * RULE.size,
            4,
            4 * sums,
            *(t.nbytes for pair in tables for t in pair),
        ]
        rule_region, factor, sum_region, *rest = regions = allocate_regions(self._backend, sizes)
        for region, tensor in zip(rest, (t for pair in tables for t in pair), strict=True):
            self._backend.upload(region, tensor)
        # Without clipping, the factor is the scale that heads the rules.
        shared = {_RULES: rule_region, _SUMS: sum_region, _FACTOR: factor if norms else rule_region}
        operands = [shared | {_ROWS: rest[2 * i], _OWNERS: rest[2 * i + 1]} for i in range(len(tables))]

        stepping: list[Launch] = []
        for i, (dtype, codes) in enumerate(updates):
            constants = {"TILE": tile, "TYPE": TYPES[dtype], "LOG": codes == "log", "LANES": lanes}
            stepping.append(
                (Kernel("adamw", threads, tuple(constants.items())), operands[i], len(tables[i][1]), 0)
            )
        summing: list[Launch] = []
        offset = sum_region.offset
        for i, dtype in enumerate(norms, len(updates)):
            tiles = len(tables[i][1])
            kernel = Kernel(
                "gradient_norm", fitting_threads(256, limits), (("TILE", _NORM_TILE), ("TYPE", TYPES[dtype]))
            )
            summing.append(
                (
                    kernel,
                    operands[i] | {CODES["OUTPUT"]: Region(sum_region.block, offset, 4 * tiles)},
                    tiles,
                    0,
                )
            )
            offset += 4 * tiles
        last = Kernel("gradient_norm", fitting_threads(1024, limits), (("LAST", True),))
        clipping = [summing, [(last, shared | {CODES["OUTPUT"]: factor}, 1, sums)]] if norms else []
        return record(self._backend, [*clipping, stepping]), regions


def _address(region: Region) -> int:
    return region.block.address + region.offset


def _table(rows: Sequence[Sequence[int]], tile: int) -> tuple[Tensor, Tensor]:
    """The shader's rows, and the row that each tile belongs to."""
    tiles = [-(-row[4] // tile) for row in rows]
    firsts = np.cumsum([0, *tiles])
    packed = b"".join(
        _ROW.pack(*row[:5], first, *row[5:], 0) for row, first in zip(rows, firsts, strict=False)
    )
    owners = np.repeat(np.arange(len(rows), dtype=np.int32), tiles)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8), torch.from_numpy(owners)
