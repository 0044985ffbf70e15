"""Replace `forward`, `generate` and the method behind `to` on each module that has parameters.

Callers may start anywhere in a model, so the outermost replaced `forward` is what runs as a graph, and those
inside it are traced. The replacements are attributes of the instances, so classes stay as they are.
A deep copy is wrapped too, and a pickle is not.
"""

import contextlib
import copy
import inspect
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from potluck import torch_private
from potluck.autograd.mirror import MOVED, Mirror
from potluck.autograd.mirrors import Mirrors
from potluck.autograd.runner import Runner
from potluck.autograd.stages import Limits, Stages
from potluck.autograd.watched import keeper_of
from potluck.errors import CaptureError, Error
from potluck.wrapping.generation import Generation

_LINK = "potluck_link"  # The attribute of a wrapped module.
_OURS = "potluck_replacement"  # And that of a function that stands for one of its methods.


class Options(NamedTuple):
    devices: Limits
    precision: torch.dtype | None


class Wrapping:
    """What the modules of one wrapped model share. That of a copy opens its devices on the first call."""

    def __init__(self, options: Options, stages: Stages | None = None) -> None:
        self.options = options
        self.roots: list[nn.Module] = []
        self.modules: list[nn.Module] = []  # Those whose methods are replaced.
        self.is_open, self.is_generating = True, False
        self._mirrors = Mirrors(stages) if stages else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapping":
        return Wrapping(self.options)

    @property
    def mirrors(self) -> Mirrors:
        if self._mirrors is None:
            self._mirrors = Mirrors(Stages(self.options.devices))
            inner = {child for module in self.modules for child in module.children()}
            self.cover([module for module in self.modules if module not in inner])
        return self._mirrors

    def cover(self, roots: Sequence[nn.Module]) -> None:
        mirrors = self.mirrors
        self.roots = mirrors.roots = list(roots)
        try:
            mirrors.stages.use(mirrors.adopt)
        except BaseException:
            self.close()
            raise
        for module in (module for root in roots for module in root.modules()):
            if vars(module).get(_LINK) is None and next(module.parameters(), None) is not None:
                vars(module)[_LINK] = link = _Link(self)
                self.modules.append(module)
                link.replace_forward(module)
                vars(module)[torch_private.CONVERT] = types.MethodType(_convert, module)
                if hasattr(type(module), "can_generate") and hasattr(type(module), "generate"):
                    vars(module).setdefault("generate", types.MethodType(_generate_for(type(module)), module))

    def follow(self, called: nn.Module) -> None:
        """A module is being called from outside. If that is by a `forward` that someone has put in the place
        of ours, that one is traced from now on, so that its own arithmetic runs on the device too."""
        forwards = list(map(dict.get, map(vars, self.modules), ["forward"] * len(self.modules)))
        for module, forward in zip(self.modules, forwards, strict=True):
            if not _is_ours(forward) and module is not called and any(called is m for m in module.modules()):
                vars(module)[_LINK].replace_forward(module, late=True)

    def close(self) -> None:
        if self._mirrors is not None and self._mirrors.is_open:
            self._mirrors.close()
        self.is_open = False
        for module in self.modules:
            table = vars(module)
            link = table[_LINK]
            for name in ("forward", "generate", torch_private.CONVERT):
                if _is_ours(table.get(name)):
                    del table[name]
                    if name == "forward" and link.inner[-1] is not None:
                        table[name] = link.inner[-1]
            if link.generation:
                link.generation.close()
            link.runners, link.generation = {}, None
            if "forward" not in table or (len(link.inner) == 1 and table["forward"] is link.inner[0]):
                del table[_LINK]  # Else another's replacement may still call ours.
        self.modules, self.roots = [], []


@dataclass(eq=False)
class _Link:
    wrapping: Wrapping
    inner: list[Any] = field(default_factory=list)  # What each of our `forward`s replaced, or None.
    runners: dict[int, Runner | None] = field(default_factory=dict)  # None for one that is no graph.
    late: set[int] = field(default_factory=set)
    generation: Generation | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Link":
        twin = memo[id(self)] = _Link(copy.deepcopy(self.wrapping, memo), late=set(self.late))
        twin.inner = copy.deepcopy(self.inner, memo)
        owners = [module for module in self.wrapping.modules if vars(module)[_LINK] is self]
        twin.wrapping.modules += [memo[id(module)] for module in owners if id(module) in memo]
        twin.wrapping.is_open = self.wrapping.is_open
        return twin

    def __reduce__(self) -> Any:
        return type(None), ()

    def replace_forward(self, module: nn.Module, late: bool = False) -> None:
        self.inner.append(vars(module).get("forward"))
        place = len(self.inner) - 1
        self.late |= {place} if late else set()

        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return torch.compiler.disable(_forward)(self, place, args, kwargs)
            return _forward(self, place, args, kwargs)

        vars(module)["forward"] = types.MethodType(_standing_for(module.forward, forward), module)


def _forward(module: nn.Module, place: int, args: Any, kwargs: Any) -> Any:
    link: _Link | None = vars(module).get(_LINK)
    inner = link.inner[place] if link and place < len(link.inner) else None
    own = inner or types.MethodType(type(module).forward, module)
    if link is None or not link.wrapping.is_open or link.wrapping.is_generating or torch_private.is_faking():
        return own(*args, **kwargs)
    if torch_private.is_transforming():
        raise Error("torch.func cannot transform a wrapped model. Call potluck.unwrap(model) first.")
    wrapping = link.wrapping
    mirrors = wrapping.mirrors
    if place not in link.runners or ((known := link.runners[place]) and known.module is not module):
        link.runners[place] = Runner(mirrors, module, own, wrapping.options.precision)
    if module not in wrapping.roots:
        wrapping.follow(module)
    if (runner := link.runners[place]) is None:
        return own(*args, **kwargs)
    try:
        return runner(*args, **kwargs)
    except CaptureError as error:
        replaced = (vars(m).get("forward") for m in wrapping.modules if any(m is x for x in module.modules()))
        if inner is None and all(map(_is_ours, replaced)):
            raise
        reason = str(error).partition(". In the place of")[0].partition(". Check that")[0].rstrip(".")
    result = own(*args, **kwargs)
    link.runners[place] = None
    warnings.warn(
        f"{reason}. So the code of {type(module).__name__} itself runs on the host, and the modules that it "
        "calls run on the device one by one, which is slower.",
        stacklevel=2,
    )
    return result


def _standing_for(method: Callable[..., Any], function: Any) -> Any:
    """With its signature, which frameworks read. They would follow `__wrapped__` past us."""
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(method)
        first = inspect.Parameter("potluck_self", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    function.__doc__, vars(function)[_OURS] = method.__doc__, True
    return function


def _is_ours(method: Any) -> bool:
    """`functools.wraps` copies the mark, but not the code."""
    function = getattr(method, "__func__", None)
    return getattr(function, _OURS, False) and function.__code__.co_filename == __file__  # type: ignore[union-attr]


def _convert(module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`to`, `cuda` and `half` apply a function to every tensor."""
    try:
        target: Any = function(torch.empty(0, device="cpu")).device
    except (AssertionError, RuntimeError, ImportError):  # torch does not have that device.
        target = "another device"
    if str(target) != "cpu":
        raise Error(MOVED.format(target))
    return getattr(type(module), torch_private.CONVERT)(module, function, *args, **kwargs)


_convert.__name__, vars(_convert)[_OURS] = torch_private.CONVERT, True  # A pickle finds a method by its name.


def _generate_for(kind: Any) -> Callable[..., Any]:
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        link = vars(self).get(_LINK)
        if link is None or not link.wrapping.is_open or link.wrapping.is_generating:
            return kind.generate(self, *args, **kwargs)
        link.generation = link.generation or Generation(link.wrapping.mirrors, self)
        # The engine refuses a model that has a `generate` of its own.
        link.wrapping.is_generating, ours = True, vars(self).pop("generate", None)
        try:
            return link.generation(*args, **kwargs)
        finally:
            link.wrapping.is_generating = False
            vars(self).update({"generate": ours} if ours else {})

    return _standing_for(types.MethodType(kind.generate, kind), generate)


def wrappings_of(model: nn.Module) -> list[Wrapping]:
    links = [link for module in model.modules() if (link := vars(module).get(_LINK))]
    keepers = [keeper_of(tensor) for tensor in (*model.parameters(), *model.buffers())]
    roots = {root for keeper in keepers if isinstance(keeper, Mirror) for root in keeper.mirrors.roots}
    links += [link for root in roots if (link := vars(root).get(_LINK))]
    return [each for each in dict.fromkeys(map(attrgetter("wrapping"), links)) if each.is_open]
