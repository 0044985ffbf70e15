"""A replica's process: it opens the model on its devices, says that it is ready, and serves.

A process of its own keeps HTTP from holding Python's lock between steps, lets replicas of different speeds
run apart, and confines a driver's crash to one of them.
"""

import signal
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from potluck.errors import Error, NotForTheEngine
from potluck.inference.generation.batching import Engine
from potluck.inference.pretrained import Setup, end_tokens
from potluck.inference.serving.continuous import Batcher
from potluck.inference.serving.in_turn import embed, generate_in_turn
from potluck.inference.serving.messages import Capacity, Closed, Inbox, Ready, Sizes
from potluck.inference.serving.sizing import prepare
from potluck.models.pretrained import PretrainedTokenizer, context_length

_UNSTATED_CONTEXT = 32768


def run(pipe: Connection, setup: Setup, sizes: Sizes, threads: int) -> None:
    """It ends when the pipe closes. A terminal or a service manager signals all of the server's processes."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {str(message)!a}\n"
    torch.set_num_threads(threads)
    inbox = Inbox(pipe)
    with suppress(Closed):
        try:
            serve(inbox, setup, sizes)
        except (Error, ValueError, OSError) as error:
            inbox.send(Error(str(error)))


def serve(inbox: Inbox, setup: Setup, sizes: Sizes) -> None:
    if embedder := setup.open_embedder():
        _serve_embeddings(*embedder, inbox, setup, sizes)
    else:
        serve_text(*setup.open(), inbox, setup, sizes)


def _serve_embeddings(model: Any, tokenizer: Any, inbox: Inbox, setup: Setup, sizes: Sizes) -> None:
    capacity = Capacity(_context(sizes, model.longest), sizes.batch)
    ready = Ready(capacity, tokenizer, model.model.config.vocab_size, embeds=True)
    with setup.start(model) as program:
        program(*(torch.ones(2, min(16, capacity.context), dtype=torch.int64) for _ in range(2)))
        inbox.send(ready)
        embed(program, inbox, ready)


def serve_text(model: Any, tokenizer: Any, inbox: Inbox, setup: Setup, sizes: Sizes) -> None:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    ends = end_tokens(model, tokenizer) | {*PretrainedTokenizer(tokenizer).end_of_turn()}
    general = Ready(
        Capacity(_context(sizes, context_length(model.config)), batch=1),
        tokenizer,
        vocabulary,
        frozenset(end for end in ends if 0 <= end < vocabulary),
        has_encoder=model.config.is_encoder_decoder,
    )

    def on_engine(engine: Engine) -> None:
        ready = replace(general, capacity=prepare(engine, sizes), vocabulary=engine.compiler.vocabulary)
        if sizes.context and ready.capacity.context < sizes.context:
            raise Error(
                f"--context is {sizes.context}, but the cache holds {ready.capacity.cache_tokens} tokens. "
                "Give a shorter context, or more memory or --cache-tokens."
            )
        inbox.send(ready)
        Batcher(engine, inbox, ready).run()

    with setup.start(model) as program:
        try:
            program._drive_engine(on_engine)
        except NotForTheEngine as refusal:
            note = f"This model takes the slower general path, one request at a time: {refusal}."
        inbox.send(replace(general, note=note))
        generate_in_turn(program, inbox, general)


def _context(sizes: Sizes, most: int | None) -> int:
    if sizes.context and most and sizes.context > most:
        raise ValueError(f"--context {sizes.context} is more than the {most} tokens that this model reads.")
    return sizes.context or most or _UNSTATED_CONTEXT
