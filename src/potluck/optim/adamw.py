"""`AdamW4bit`: the torch.optim interface over the kernels."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple, Protocol, overload

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from potluck import torch_private
from potluck.optim.kernels.choice import kernel_for
from potluck.optim.launches import Entry, Launches
from potluck.optim.saved import check_options, fit_state_dict
from potluck.optim.snapshot import Snapshot
from potluck.optim.state import FORMAT_VERSION, KEYS, fitted, form_of
from potluck.optim.work import Rule

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Prepared(NamedTuple):
    """What one step leaves for the next to reuse. A rule serves the parameters of one group and age."""

    launches: Launches
    snapshot: Snapshot
    groups: list[tuple[int, str]]  # each one's size and format
    positions: Sequence[int]  # of the parameters that have gradients
    rules: list[tuple[int, int]]  # each rule's group, and one of its parameters, which has the step count


class Stepper(Protocol):
    """Steps parameters where their numbers are, as a wrapped model's are on its device. It keeps their state.

    A parameter names its own in the attribute `potluck_stepper`, which its class has.
    """

    def step(
        self, optimizer: "AdamW4bit", parameters: Sequence[Tensor], states: dict[Tensor, Any]
    ) -> set[int]:
        """Gives the ids of the parameters that it has seen to, whose states it has taken out of `states`."""

    def give_back(self, optimizer: "AdamW4bit") -> dict[Tensor, Any]:
        """The states that it holds, which it then forgets."""


class AdamW4bit(Optimizer):
    """A replacement for `torch.optim.AdamW` that keeps 1.06 bytes of state a parameter, not 8.

    `codes="log"` trains like fp32 AdamW; `"classic"` is the published 4-bit format.

    >>> model = torch.nn.Linear(128, 128, bias=False)
    >>> optimizer = AdamW4bit(model.parameters(), lr=1e-3)
    >>> model(torch.ones(128)).sum().backward()
    >>> optimizer.step()
    >>> state = optimizer.state[model.weight]
    >>> (state["log_codes"].nbytes + state["log_scales"].nbytes) / model.weight.numel()
    1.0625
    """

    __module__ = "potluck"  # See pickles.py.
    _prepared: _Prepared | None = None
    _steppers: tuple[Stepper, ...] = ()  # Those that hold some of the state.
    _choose_kernel = staticmethod(kernel_for)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        codes: str = "log",
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize, codes=codes
        )
        check_options(defaults)
        # The version sits in the groups, since some checkpoint tools keep only those and the state.
        super().__init__(params, {**defaults, "format_version": FORMAT_VERSION})

    @property
    def state(self) -> Any:
        self.take_back_state()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self.take_back_state()
        vars(self)["state"] = state

    def take_back_state(self) -> None:
        """Fetch the state that a wrapped model's device holds. The next step sends it again."""
        while self._steppers:
            vars(self)["state"].update(self._steppers[0].give_back(self))
            self._steppers = self._steppers[1:]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_options(self.defaults | param_group)
        torch_private.without_dynamo(Optimizer.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        torch_private.without_dynamo(Optimizer.zero_grad)(self, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return torch_private.without_dynamo(Optimizer.state_dict)(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load AdamW4bit's state, or torch.optim.AdamW's. The saved groups' options replace ours."""
        # torch would cast codes and scales to the parameter's dtype, so they go around it:
        # out after the user's last pre-hook, and back in before the first post-hook.
        states: dict[Tensor, Any] = {}
        self.take_back_state()

        def take(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, found = fit_state_dict(saved, self.param_groups)
            states.update(found)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            torch_private.without_dynamo(Optimizer.load_state_dict)(self, state_dict)
        self._prepared = None

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        (torch.compiler.disable(self._update) if torch.compiler.is_compiling() else self._update)()
        return loss

    def _update(self) -> None:
        params = list(chain.from_iterable(group["params"] for group in self.param_groups))
        if any(hasattr(kind, "potluck_stepper") for kind in set(map(type, params))):
            if len(done := self._step_elsewhere(params)) == len(params):
                return
            grads: list[Any] = [None if id(param) in done else param.grad for param in params]
        else:
            grads = list(map(attrgetter("grad"), params))
        positions: Sequence[int] = range(len(params))
        if any(map(is_, grads, repeat(None))):
            positions = [position for position in positions if grads[position] is not None]
            params, grads = [params[i] for i in positions], [grads[i] for i in positions]

        with torch.no_grad():
            prepared = self._prepared
            if (
                prepared is None
                or (prepared.groups, prepared.positions) != (self._group_facts(), positions)
                or not prepared.snapshot.holds(params, grads, vars(self)["state"])
            ):
                prepared = self._prepared = self._prepare(positions, params, grads)
            steps = prepared.snapshot.steps
            prepared.launches.run(
                grads, [Rule.of(self.param_groups[g], steps[i] + 1) for g, i in prepared.rules]
            )
        prepared.snapshot.count_step()
        torch.autograd.graph.increment_version(params)

    def _step_elsewhere(self, params: Sequence[Tensor]) -> set[int]:
        by_stepper: dict[Stepper, list[Tensor]] = {}
        for param in params:
            if stepper := getattr(param, "potluck_stepper", None):
                by_stepper.setdefault(stepper, []).append(param)
        self._steppers = tuple(dict.fromkeys([*self._steppers, *by_stepper]))
        states = vars(self)["state"]
        return set().union(*(stepper.step(self, own, states) for stepper, own in by_stepper.items()))

    def _group_facts(self) -> list[tuple[int, str]]:
        return [(len(group["params"]), group["codes"]) for group in self.param_groups]

    def _prepare(
        self, positions: Sequence[int], params: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> _Prepared:
        every = vars(self)["state"]
        states = [every[param] for param in params]
        for group in self.param_groups:
            check_options({**group, "lr": 0.0})  # Reading a tensor lr would wait for its GPU.
        groups = [index for index, group in enumerate(self.param_groups) for _ in group["params"]]
        rules: dict[tuple[int, int], tuple[int, int]] = {}  # (group, step) -> (rule, its first parameter)
        entries, keys = [], []
        for index, (position, param, state) in enumerate(zip(positions, params, states, strict=True)):
            _check_tensors(param, grads[index], position)
            codes = self.param_groups[groups[position]]["codes"]
            form = form_of(param, codes)
            ready = fitted(state, param, form, position, copy=False)
            state.clear()
            state.update(ready)
            rule, _ = rules.setdefault((groups[position], state["step"]), (len(rules), index))
            entries.append(Entry(param, state, position, codes, rule))
            keys.append(KEYS[form])
        return _Prepared(
            Launches(entries, grads, self._choose_kernel),
            Snapshot(params, grads, states, keys, every),
            self._group_facts(),
            positions,
            [(group, follower) for (group, _), (_, follower) in rules.items()],
        )


def _check_tensors(param: Tensor, grad: Tensor, position: int) -> None:
    if grad.layout != torch.strided or param.layout != torch.strided:
        raise ValueError(
            f"Parameter {position} has a sparse gradient, and AdamW4bit takes only dense ones. Build its "
            "layer with sparse=False, or give that parameter to torch.optim.SparseAdam."
        )
    if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        kind = "complex" if grad.is_complex() else "of another dtype"
        raise ValueError(
            f"AdamW4bit takes float32, bfloat16, float16 and float64, but parameter {position} is {kind} "
            f"({grad.dtype}). Give it to torch.optim.AdamW."
        )
    for tensor in (param, grad):
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(
                f"Parameter {position} is a {type(tensor).__name__}, and AdamW4bit takes only plain tensors. "
                "Give it to torch.optim.AdamW, or let potluck.train divide the state among devices."
            )
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"Parameter {position} is {tuple(param.shape)} on {param.device}, but its gradient is "
            f"{tuple(grad.shape)} on {grad.device}. Call zero_grad() after moving or resizing it."
        )
