"""AdamW4bit's step on a Vulkan device, which keeps the state. The shaders are the Vulkan backend's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from potluck.backends.interface import Backend
from potluck.backends.vulkan.handwritten import VulkanBackend
from potluck.optim.kernels.vulkan_plan import Row, VulkanPlan
from potluck.optim.noise import salt
from potluck.optim.saved import check_options
from potluck.optim.state import KEYS, fitted, form_of
from potluck.optim.work import Rule
from potluck.runtime.tensors import DeviceTensor, allocate_tensors, download, free_tensors, upload

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALIGNMENT = 512  # Bytes, for every tensor that the shader touches, since it reads whole blocks of elements.

Groups = Sequence[Mapping[str, Any]]
Places = Mapping[Tensor, tuple[DeviceTensor, DeviceTensor]]  # Each parameter's values and its gradient.


@dataclass
class _State:
    form: str
    step: int
    tensors: Sequence[DeviceTensor]


@dataclass
class _Prepared:
    places: object
    fingerprint: object
    plan: VulkanPlan
    states: Sequence[_State]
    rules: Sequence[tuple[int, _State]]  # Each rule's group, and a state that follows it.


class VulkanAdamW:
    """Parameters are named by their tensors on the host, whose values are never read."""

    def __init__(self, backend: Backend) -> None:
        assert isinstance(backend, VulkanBackend)
        self._backend = backend
        self._states: dict[Tensor, _State] = {}
        self._prepared: _Prepared | None = None

    def step(
        self,
        groups: Groups,
        places: Places,
        scale: float = 1.0,
        max_norm: float | None = None,
    ) -> None:
        """Queue a step of the parameters that are in `places`.

        The gradients count as multiplied by `scale`, and then as clipped to `max_norm`. Given the same
        `places` object as last time, nothing is recorded again.
        """
        if not places:
            return
        fingerprint = (max_norm is None, [(len(group["params"]), group["codes"]) for group in groups])
        prepared = self._prepared
        if prepared is None or prepared.places is not places or prepared.fingerprint != fingerprint:
            self._drop_plan()
            prepared = self._prepared = self._prepare(groups, places, max_norm is not None, fingerprint)
        rules = [Rule.of(groups[group], state.step + 1) for group, state in prepared.rules]
        prepared.plan.run(rules, scale, max_norm)
        for state in prepared.states:
            state.step += 1

    def download_state(self) -> dict[Tensor, dict[str, Any]]:
        """As `AdamW4bit.state` holds it."""
        result: dict[Tensor, dict[str, Any]] = {}
        for param, state in self._states.items():
            tensors = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in state.tensors]
            download(zip(state.tensors, tensors, strict=True))
            result[param] = {"step": state.step, **dict(zip(KEYS[state.form], tensors, strict=True))}
        return result

    def upload_state(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Replace all state with what `AdamW4bit.load_state_dict` has left in its `state`."""
        self.close()
        self._admit({param: state for param, state in states.items() if state})

    def state_bytes(self) -> int:
        return sum(each.region.nbytes for state in self._states.values() for each in state.tensors)

    def close(self) -> None:
        self._drop_plan()
        free_tensors(each for state in self._states.values() for each in state.tensors)
        self._states = {}

    def _drop_plan(self) -> None:
        if prepared := self._prepared:
            self._prepared = None
            prepared.plan.close()

    def _admit(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        forms = [next(form for form, keys in KEYS.items() if keys[0] in state) for state in states.values()]
        pairs = [
            [state[key] for key in KEYS[form]] for state, form in zip(states.values(), forms, strict=True)
        ]
        given = [tensor for pair in pairs for tensor in pair]
        held = allocate_tensors(self._backend, given, ALIGNMENT)
        for i, ((param, state), form) in enumerate(zip(states.items(), forms, strict=True)):
            self._states[param] = _State(form, int(state["step"]), held[2 * i : 2 * i + 2])
        upload(zip(held, given, strict=True))

    def _prepare(self, groups: Groups, places: Places, clips: bool, fingerprint: Any) -> _Prepared:
        listed = [(index, param) for index, group in enumerate(groups) for param in group["params"]]
        stepping = {p: (i, position) for position, (i, p) in enumerate(listed) if p in places and p.numel()}
        for given in groups:
            check_options(given)
        forms = {param: form_of(param, groups[i]["codes"]) for param, (i, _) in stepping.items()}

        def fit(param: Tensor, state: Mapping[str, Any]) -> Mapping[str, Any]:
            return fitted(state, param, forms[param], stepping[param][1], copy=False)

        if any(param in self._states and self._states[param].form != form for param, form in forms.items()):
            self.upload_state({p: fit(p, s) if p in forms else s for p, s in self.download_state().items()})
        self._admit({param: fit(param, {}) for param in stepping if param not in self._states})

        rules: dict[tuple[int, int], tuple[int, _State]] = {}
        rows = []
        for param, (group, position) in stepping.items():
            state = self._states[param]
            rule, _ = rules.setdefault((group, state.step), (len(rules), state))
            home, grad, first, second = (each.region for each in (*places[param], *state.tensors))
            options = state.form, groups[group]["codes"], salt(position), rule
            rows.append(Row(param.dtype, param.numel(), grad, home, first, second, *options))
        # As in clip_grad_norm_, a gradient counts even if the optimizer was not given its parameter.
        counting = [
            Row(p.dtype, p.numel(), grad.region) for p, (_, grad) in places.items() if clips and p.numel()
        ]
        plan = VulkanPlan(self._backend, rows, counting)
        followers = [(group, state) for (group, _), (_, state) in rules.items()]
        return _Prepared(places, fingerprint, plan, [self._states[param] for param in stepping], followers)
