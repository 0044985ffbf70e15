"""The general path of generation: transformers' own `generate` drives, and the devices run each forward pass.

`generate` is given a stand-in for the model. Whichever of its modules it calls, such as the encoder or the
whole, runs as one graph. A module that cannot be one graph, as when it branches on a tensor's values, runs
its own Python on the host, and each module that it calls is again a graph if it can be.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from potluck import torch_private
from potluck.compiler.inference import Compiler
from potluck.compiler.trace.forward import Forward
from potluck.devices.generators import fork_rng
from potluck.errors import CaptureError
from potluck.inference.generation.sampling import Sampling, check_logit_bias, check_seed, mixed_seed
from potluck.inference.generation.stateful import Function, StatefulCalls
from potluck.ir.graph import Weight
from potluck.models.fixed_cache import FixedCaches
from potluck.models.pretrained import import_transformers
from potluck.models.stand_in import check_lengths_with, check_tokens, generating_modules, stand_in
from potluck.runtime.session import SHAPES, Session


class GeneralPath:
    def __init__(
        self, model: Any, compiler: Compiler, session: Session, check: Callable[[int, int, str], None]
    ) -> None:
        """`check(batch, length, subject)` raises if those are beyond the program's or the model's limits."""
        self._own, self.model = model, stand_in(model)
        self._compiler, self._session, self._check = compiler, session, check
        unchanging = [import_transformers().PreTrainedConfig]
        self._calls = StatefulCalls(self.model, compiler, session, unchanging)
        self._caches = FixedCaches()
        self._broken: dict[Hashable, CaptureError] = {}  # The calls that cannot be one graph.
        self._ran: set[Function] = set()
        self._said: set[str] = set()
        self._host_has_weights = False
        for name, module in self.model.named_modules():
            vars(module)["forward"] = self._replacement(name or type(module).__name__, module)
        check_lengths_with(
            self.model,
            lambda prompt, new: check(1, prompt + new, f"The prompt's {prompt} tokens and {new} new ones"),
        )

    def generate(self, seed: Any = None, **options: Any) -> Any:
        """What `model.generate` gives. Call it within the session's `use`."""
        options = _in_transformers_terms(self.model, **options)
        check_tokens(self.model, options)
        names = (self.model.main_input_name, "input_ids", "inputs_embeds")
        rows = next((len(options[name]) for name in names if options.get(name) is not None), 1)
        self._check(rows, 0, "")
        for twin, own in zip(*map(generating_modules, (self.model, self._own)), strict=True):
            if "generation_config" in vars(own):
                twin.generation_config = own.generation_config
        try:
            with _seeded(seed):
                return self.model.generate(**options)
        finally:
            self._caches = FixedCaches()
            self._calls.forget_copies()

    def _replacement(self, name: str, module: nn.Module) -> Callable[..., Any]:
        own = module.forward

        @functools.wraps(own)  # `generate` reads the signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._calls.tracing:
                return own(*args, **kwargs)
            if hasattr(type(module), "generate"):
                with contextlib.suppress(CaptureError), self._caches.shown(module, kwargs) as shown:
                    return self._on_devices(own, args, *shown)
            try:
                return self._on_devices(own, args, kwargs, [])
            except CaptureError as error:
                if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
                    raise  # Hooks collect those, which would run inside the graphs.
                reason = (
                    str(error).removesuffix(Forward.wording.otherwise).removesuffix(Forward.wording.on_values)
                )
            self._give_the_host_weights()
            result = own(*args, **kwargs)
            if reason not in self._said:
                self._said.add(reason)
                warnings.warn(
                    f"{reason}So the code of {name} itself runs on the host, and the modules that it "
                    "calls run on the devices one by one, which is slower.",
                    stacklevel=1,
                )
            return result

        return forward

    def _on_devices(self, function: Function, args: Any, kwargs: Any, resident: list[torch.Tensor]) -> Any:
        packing, layout = self._calls.pack(args, kwargs)
        if error := self._broken.get((function, layout)):
            raise CaptureError(*error.args)
        if function not in self._ran:
            self._ran.add(function)
            self._session.keep_shapes(SHAPES + 2 * len(self._ran))
        try:
            return self._calls.call(function, packing, layout, resident)
        except CaptureError as error:
            self._broken[function, layout] = CaptureError(*error.args)  # Without the trace's frames.
            raise

    def _give_the_host_weights(self) -> None:
        """Code that runs on the host may read any of them, which must be real and of the program's dtype."""
        if self._host_has_weights:
            return
        loaded: dict[int, torch.Tensor] = {}
        for prefix, module in self.model.named_modules():
            table = torch_private.own_parameters(module), torch_private.own_buffers(module)
            for tensors in table:
                for name, tensor in tensors.items():
                    if tensor is None:
                        continue
                    cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
                    dtype = (cast and self._compiler.dtype) or tensor.dtype
                    if id(tensor) not in loaded and (tensor.is_meta or dtype != tensor.dtype):
                        source = self._compiler.sources.of(f"{prefix}.{name}", tensor)
                        loaded[id(tensor)] = Weight(source, tuple(tensor.shape), dtype).load()
                    tensors[name] = loaded.get(id(tensor), tensor)
        self._host_has_weights = True


@contextlib.contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    """transformers draws from torch's own generators, which are put back afterwards."""
    check_seed(seed)
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with fork_rng(cards, enabled=seed is not None):
        if seed is not None:
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in cards)):
                generator.manual_seed(mixed_seed(str(seed).encode()))
        yield


def _in_transformers_terms(
    model: Any,
    logit_bias: Any = None,
    presence_penalty: Any = None,
    frequency_penalty: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """The options, with the engine's own ones as biases and processors."""
    if logit_bias is not None and (
        biases := check_logit_bias(logit_bias, model.config.get_text_config(decoder=True).vocab_size)
    ):
        given = options.get("sequence_bias") or {}
        merged = {tuple(ids): bias for ids, bias in (given.items() if isinstance(given, dict) else given)}
        options["sequence_bias"] = merged | {(i,): merged.get((i,), 0.0) + b for i, b in biases.items()}
    if presence_penalty or frequency_penalty:
        sampling = Sampling(presence_penalty=presence_penalty or 0, frequency_penalty=frequency_penalty or 0)
        processors = [_Penalties(sampling), *(options.get("logits_processor") or ())]
        options["logits_processor"] = import_transformers().LogitsProcessorList(processors)
    return options


class _Penalties:
    """The presence and frequency penalties. They count only new tokens, and the first call has none."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._prompt: int | None = None

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._prompt = tokens.shape[1] if self._prompt is None else self._prompt
        new = tokens[:, self._prompt :]
        counts = torch.zeros_like(scores).scatter_add(1, new, torch.ones_like(new, dtype=scores.dtype))
        return (
            scores
            - counts * self._sampling.frequency_penalty
            - (counts > 0) * self._sampling.presence_penalty
        )
