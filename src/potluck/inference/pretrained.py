"""A language model by name, on its devices, for the commands: `generate`, `plan`, `chat` and `serve`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from potluck.compiler.planning.plan import Plan
from potluck.data.records import Chat
from potluck.devices.capacities import capacities
from potluck.devices.listing import resolve_devices
from potluck.inference.api import schedule, shard
from potluck.inference.options import replica_groups, stored_bytes
from potluck.inference.program import Program
from potluck.models.embedding import load_embedder, pooling_of
from potluck.models.loading import find_source
from potluck.models.meta import is_converted, meta_model, weights_folder
from potluck.models.pretrained import PretrainedTokenizer, context_length, load_model, load_tokenizer
from potluck.models.streamers import Stopwatch, TextStream, before_stop, continuation
from potluck.weights.api import quantize
from potluck.weights.dtypes import check_dtype

DEFAULT_CONTEXT = 2048
_TIMED_PROMPT = 32  # The time of fewer tokens says nothing of a speed.


@dataclass(frozen=True)
class Setup:
    """The flags that choose a layout, as typed."""

    model: str
    devices: str | None = None
    replicas: str | None = None
    shares: str | None = None
    memory: str | None = None
    dtype: str = "auto"
    quantize: str | None = None
    base: str | None = None  # In place of an adapter's own.

    def _dtype(self) -> torch.dtype | None:
        """For "auto": float32 if all devices are CPUs, which are slow at 16 bits, and else as stored."""
        if self.dtype != "auto":
            return check_dtype(self.dtype)
        named = self.replicas if self.replicas not in (None, "auto") else self.devices
        ids = resolve_devices((named or "auto").replace("+", ","), vulkan=True)
        return torch.float32 if set(ids) == {"cpu"} else None

    def _opened(self) -> tuple[Any, Any] | None:
        """The model and tokenizer, unless it is a plain Hugging Face model, which stays in its files."""
        dtype, source = self._dtype(), find_source(self.model, self.quantize, self.base)
        if source.is_plain:
            return None
        dtype = None if self.dtype == "auto" and source.is_quantized else dtype
        return source.model(dtype), source.tokenizer()

    def _program(self, model: Any, **options: Any) -> Program:
        devices = self.devices or "auto"
        if self.replicas is None and self.shares is None:
            return schedule(model, devices, memory=self.memory, **options)
        if self.replicas is None:  # Shares divide the weights, so the devices make one replica.
            return shard(model, [devices], shares=self.shares or "auto", memory=self.memory, **options)
        return shard(
            model, self.replicas, devices=devices, shares=self.shares or "auto", memory=self.memory, **options
        )

    def open(self) -> tuple[Any, Any]:
        """The model and its tokenizer. The weights may still be in their files, for `start` to read."""
        return self._opened() or (meta_model(self.model, self._dtype()), load_tokenizer(self.model))

    def open_embedder(self) -> tuple[Any, Any] | None:
        """As `open`, if the model makes embeddings and not text."""
        if not (pooling := pooling_of(self.model)):
            return None
        model, tokenizer = load_embedder(self.model, pooling, self._dtype())
        return quantize(model, self.quantize) if self.quantize else model, tokenizer

    def start(self, model: Any) -> Program:
        """A model from `open`, on its devices."""
        if not any(parameter.is_meta for parameter in model.parameters()):
            return self._program(model)
        if folder := None if is_converted(model) else weights_folder(self.model):
            return self._program(model, weights=folder)
        return self._program(load_model(self.model, dtype=model.dtype, encoder=True))

    def by_replica(self) -> list[tuple[list[str], "Setup"]]:
        """Each replica's devices, and a setup of it alone. Those that share a memory each get a part."""
        if self.replicas is None:
            return [(resolve_devices(self.devices or "auto", vulkan=True), self)]
        size = 0
        if self.replicas.strip().lower() == "auto":
            size = stored_bytes((self.open_embedder() or self.open())[0], None)
        groups, limits = replica_groups(self.replicas, self.devices or "auto", self.memory, size)
        parts = map(str, capacities([device for group in groups for device in group], limits))
        memories = [",".join(next(parts) for _ in group) for group in groups]
        return [
            (group, replace(self, devices=None, replicas="+".join(group), memory=memory))
            for group, memory in zip(groups, memories, strict=True)
        ]

    def plan(self, batch: int, context: int | None) -> tuple[Plan, int]:
        """One decoding step's plan, and the context that it is for. A folder's weights are not needed."""
        model = opened[0] if (opened := self._opened()) else meta_model(self.model, self._dtype())
        most = context_length(model.config)
        context = context or min(most or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        if most and context > most:
            raise ValueError(f"--context {context} is more than the {most} tokens that {self.model} reads.")
        with self._program(model, max_length=context) as program:
            return program.plan_generation(batch), context

    def generate(
        self,
        prompts: Sequence[str],
        *,
        chat: bool,
        system: str | None,
        stops: Sequence[str],
        max_new_tokens: int,
        write: Callable[[str], None] | None,
        **sampling: Any,
    ) -> "Generated":
        """With `write`, the first prompt's text streams to it. Generation ends where the context does."""
        model, tokenizer = self.open()
        encoder = model.config.is_encoder_decoder
        rows = [_encode(tokenizer, prompt, chat, system, encoder) for prompt in prompts]
        longest, most = max(map(len, rows)), context_length(model.config)
        if most and longest >= most:
            raise ValueError(f"A prompt has {longest} tokens, but the model's context is {most}. Shorten it.")
        pad, ends = min(end_tokens(model, tokenizer), default=0), end_tokens(model, tokenizer, stops)
        ids = torch.tensor([[pad] * (longest - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows])
        if encoder:  # Its positions count from the first column, so the padding goes last.
            ids, mask = (
                torch.stack([x.roll(len(row)) for x, row in zip(both, rows, strict=True)])
                for both in (ids, mask)
            )
        start = 1 if encoder else longest  # A decoder with an encoder begins from one token.
        max_new_tokens = min(max_new_tokens, most - start) if most else max_new_tokens
        stream = TextStream(tokenizer, write, stops)
        watch = stream if write or stops else Stopwatch()
        with self.start(model) as program:
            length = start + max_new_tokens
            timed = longest >= _TIMED_PROMPT and program._reserve_generation(len(rows), longest, length)
            tokens = program.generate(
                ids,
                mask,
                max_new_tokens=max_new_tokens,
                num_beams=1,
                eos_token_id=sorted(ends) or None,
                pad_token_id=pad,
                streamer=watch,
                stopping_criteria=[stream] if stops else None,
                **sampling,
            )
        new = tokens[:, start:].tolist()
        counts = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in new]
        if stops:
            counts = [min(count, reply.count) for count, reply in zip(counts, stream.replies, strict=True)]
        texts = [
            before_stop(continuation(tokenizer, [] if encoder else row[-4:], more[:n]), stops)
            for row, more, n in zip(rows, new, counts, strict=True)
        ]
        speed, read = watch.steps_per_second * sum(counts) / max(counts), sum(map(len, rows))
        prompt_speed = read / (watch.times[1] - watch.times[0]) if timed else None
        return Generated(texts, sum(counts), speed, read, prompt_speed)


@dataclass(frozen=True)
class Generated:
    texts: list[str]
    tokens: int
    tokens_per_second: float
    prompt_tokens: int
    prompt_tokens_per_second: float | None


def end_tokens(model: Any, tokenizer: Any, stops: Sequence[str] = ()) -> set[int]:
    """Those that end a text, and the special ones among `stops`, which leave no text to find."""
    ends = model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    added = tokenizer.added_tokens_decoder
    return ends | {token for token, each in added.items() if each.special and str(each) in stops}


def opening_messages(tokenizer: PretrainedTokenizer, system: str | None) -> list[dict[str, Any]]:
    """The system message, if there is one. A template that would leave it out is an error."""
    if system is None:
        return []
    opening, turn = [{"role": "system", "content": system}], [{"role": "user", "content": "Hi"}]
    text, without = (tokenizer.render(Chat(each), invite_reply=True) for each in (opening + turn, turn))
    if text == without and system.strip() not in text:
        raise ValueError("This model's chat template leaves --system out. Put its text in the prompt.")
    return opening


def _encode(tokenizer: Any, prompt: str, chat: bool, system: str | None, encoder: bool) -> list[int]:
    plain = PretrainedTokenizer(tokenizer)
    if chat and tokenizer.chat_template:
        messages = [*opening_messages(plain, system), {"role": "user", "content": prompt}]
        return plain.encode([plain.render(Chat(messages), invite_reply=True)])[0]
    if system is not None:
        raise ValueError(
            "--system needs a chat template, and this model has none. Put its text in the prompt."
        )
    tokens = tokenizer(prompt).input_ids if encoder else plain.start + plain.encode([prompt])[0] or plain.end
    if not tokens:
        raise ValueError("A prompt is empty, and this model has no token to start from. Give it some text.")
    return tokens
