"""A model on its devices: traced once, and scheduled for each shape of input on its first use."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch

from potluck.compiler.inference import Compiler
from potluck.compiler.planning.layouts import CompiledGraph
from potluck.compiler.planning.plan import Plan
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.forward import Signature
from potluck.compiler.trace.tree_spec import flatten
from potluck.errors import Error, NotForTheEngine
from potluck.inference.batch_dims import batch_axes
from potluck.inference.generation.batching import Engine
from potluck.inference.generation.general import GeneralPath
from potluck.inference.generation.generator import Generator
from potluck.inference.generation.steps import KEPT_SHAPES
from potluck.inference.options import check_counts
from potluck.models.pretrained import context_length
from potluck.runtime.session import Session
from potluck.weights.sources import overlap

# What `transformers.pipeline` reads of a model, and a program passes on.
_DESCRIBING = {
    *("config", "generation_config", "can_generate", "dtype", "name_or_path", "base_model_prefix"),
    *("main_input_name", "input_modalities", "output_modalities"),
    "_prepare_generation_config",  # Without it, transformers 5.17 leaves out a pipeline's own defaults.
}


class Program:
    """Call it as you would call the model. Made by `potluck.schedule` and `potluck.shard`."""

    def __init__(
        self,
        model: Callable[..., Any],
        compiler: Compiler,
        session: Session,
        batch_dims: Any = "auto",
        max_batch: int | None = None,
        max_length: int | None = None,
    ) -> None:
        self._model = model
        self._compiler, self._session, self._captures = compiler, session, Captures()
        self._batch_dims = batch_dims
        self._generator = Generator(model, compiler, session, max_batch, max_length)
        self._reasons: set[str] = set()  # For which generation has taken the general path.
        self._token = object()  # Under torch.compile, programs share a session.
        self._defaults = {"use_cache": False} if _takes_use_cache(model) else {}
        self.device = torch.device("cpu")
        if hasattr(model, "can_generate"):  # A pipeline knows what a model can do by the name of its class.
            self.__class__ = type(type(model).__name__, (type(self),), {"__qualname__": "Program"})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's result in eval mode, without gradients, on the device of the first input tensor."""
        return self._session.use(lambda: self._call(args, kwargs))

    forward = __call__

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Where this call would run, and in how much memory. Nothing is uploaded or allocated.

        With `max_length`, a language model's plan counts the caches that `generate` would keep as well.
        """
        return self._session.use(lambda: self._plan(args, kwargs, reserve=False))

    def plan_generation(self, batch_size: int = 1, length: int | None = None) -> Plan:
        """One step of `generate`, for prompts and answers of `length` tokens together, or of `max_length`."""
        if (length := self._generator.max_length if length is None else length) is None:
            raise ValueError("plan_generation needs a length, since this program has no max_length.")
        check_counts(batch_size=batch_size, length=length)
        try:
            return self._generator.plan(batch_size, length)
        except NotForTheEngine as refusal:
            raise Error(
                f"This model generates on the general path, whose steps cannot be planned ahead: {refusal}. "
                "program.plan gives the plan of a call."
            ) from None

    def reserve(self, *args: Any, **kwargs: Any) -> Plan:
        """Trace, upload and allocate for calls of this shape, ahead of the first."""
        return self._session.use(lambda: self._plan(args, kwargs, reserve=True))

    def _reserve_generation(self, batch: int, prompt: int, length: int) -> bool:
        """Trace, upload and allocate ahead of `generate`, so that a caller can time the prompt alone.

        It is false for a model of the general path, which prepares nothing ahead.
        """
        try:
            self._session.use(lambda: self._generator.reserve(batch, prompt, length), alone=True)
        except NotForTheEngine:
            return False
        return True

    def _drive_engine(self, work: Callable[[Engine], None]) -> None:
        """Lend the engine to a caller that brings its own requests. Or raises `NotForTheEngine`."""
        self._session.keep_shapes(KEPT_SHAPES)
        self._session.use(lambda: work(self._generator.engine), alone=True)

    def generate(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """The prompts and their new tokens, as `model.generate` gives them, for a transformers model.

        Pad prompts on the left. The options are transformers' own, such as `max_new_tokens`, `do_sample`,
        `top_p`, `eos_token_id`, `logits_processor` and `streamer`. The first argument may be another main
        input, such as Whisper's features. What the engine does not take goes by the slower general path.
        """
        if "generation_config" not in options:
            options.setdefault("do_sample", False)
        if not (hasattr(self._model, "generate") and hasattr(self._model, "config")):
            raise TypeError(
                "generate needs a transformers model that generates, such as a causal language model, not a "
                f"{type(self._model).__name__}."
            )
        if input_ids is None:
            input_ids = options.pop("inputs", None)
        name = getattr(self._model, "main_input_name", "input_ids")
        if name != "input_ids" and isinstance(input_ids, torch.Tensor) and not input_ids.is_floating_point():
            name = "input_ids"
        try:
            if input_ids is None or name != "input_ids":
                raise NotForTheEngine("its prompts are not given as input_ids")
            return self._generator.generate(input_ids, attention_mask, **options)
        except NotForTheEngine as refusal:
            reason = str(refusal).rstrip(".")
        if reason not in self._reasons:
            self._reasons.add(reason)
            warnings.warn(
                f"generate takes the general path, which runs on the devices but is slower: {reason}.",
                stacklevel=2,
            )
        given = {name: input_ids, "attention_mask": attention_mask}
        options |= {key: tensor for key, tensor in given.items() if tensor is not None}
        try:
            return self._session.use(lambda: self._generate_generally(options), alone=True)
        except BaseException:
            if options.get("streamer") is not None:  # Or a thread that reads it would wait for ever.
                options["streamer"].end()
            raise

    def _generate_generally(self, options: dict[str, Any]) -> Any:
        if not isinstance(assistant := options.get("assistant_model"), Program):
            return self._general.generate(**options)
        options = options | {"assistant_model": assistant._general.model}
        return assistant._session.use(lambda: self._general.generate(**options), alone=True)

    @functools.cached_property
    def _general(self) -> GeneralPath:
        return GeneralPath(self._model, self._compiler, self._session, self._generator.check)

    def to(self, device: torch.device | str) -> Self:
        """Set `device`, where a caller such as a pipeline puts the inputs. The weights do not move."""
        if isinstance(device, torch.dtype):
            raise TypeError("A program's dtype is fixed. Give dtype= to potluck.schedule or potluck.shard.")
        self.device = torch.device(device)
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _DESCRIBING:
            raise AttributeError(f"A Program has no attribute {name!r}.")
        return getattr(self._model, name)

    def close(self) -> None:
        """Release the devices. Garbage collection and exit do so too."""
        self._session.close()
        self._captures = Captures()  # They hold the model's tensors.
        self._generator.close()
        vars(self).pop("_general", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, signature, compiled = self._prepare(args, kwargs)
        if any(tensor.is_meta for tensor in tensors):
            raise ValueError("An input is on the meta device, so it can be planned for but not run.")
        inputs = [*tensors, *signature.buffers]
        if any(overlap(inputs[i], x) for i in signature.changed for j, x in enumerate(inputs) if i != j):
            raise ValueError("The model writes to an input whose memory another shares. Pass a clone.")
        results = self._session.driving(
            lambda: self._session.start(compiled.schedule, compiled.scatter(inputs))()
        )
        results = compiled.gather(results, tensors[0].device if tensors else torch.device("cpu"))
        for i in reversed(signature.changed):
            inputs[i].copy_(results.pop())
        return signature.result.fill(results)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any], reserve: bool) -> Plan:
        tensors, _, compiled = self._prepare(args, kwargs)
        plan = self._with_caches(compiled.describe(self._session.machine), tensors, reserve)
        if reserve:
            self._session.reserve(compiled.schedule)
        return plan

    def _with_caches(self, plan: Plan, tensors: list[torch.Tensor], reserve: bool) -> Plan:
        generator = self._generator
        if not (generator.max_length and tensors and generator.takes_model()):
            return plan
        length = min(generator.max_length, context_length(generator.model.config) or generator.max_length)
        step = generator.plan(batch := generator.max_batch or len(tensors[0]), length)
        if reserve:
            generator.reserve(batch, tensors[0].shape[-1], length)
        caches, peaks = ([*column, 0][: len(plan.devices)] for column in (step.cache_bytes, step.peak_bytes))
        # Where a call does not fit beside the caches, it takes their place.
        together = map(min, map(sum, zip(plan.peak_bytes, caches, strict=True)), plan.limit_bytes)
        return replace(plan, cache_bytes=caches, peak_bytes=list(map(max, together, peaks)))

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], Signature, CompiledGraph]:
        kwargs = self._defaults | kwargs
        tensors, spec = flatten((args, kwargs))

        def make() -> tuple[Signature, CompiledGraph]:
            graph, signature = self._compiler.call(self._captures, self._model, spec, tensors)
            axes = batch_axes(self._batch_dims, self._model, args, kwargs)
            axes = axes and [*axes, *(None for _ in signature.buffers)]
            return signature, self._compiler.arrange(graph, axes, self._session.homes())

        key = (self._token, spec, *[(tensor.shape, tensor.dtype) for tensor in tensors])
        return tensors, *self._session.remembered(key, make)


def _takes_use_cache(model: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters
    except (TypeError, ValueError):
        return False
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "use_cache" in parameters or (
        takes_any and getattr(getattr(model, "config", None), "use_cache", False)
    )
