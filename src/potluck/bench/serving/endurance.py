"""Many requests to a tiny model on the CPU, a tenth of them cut off or malformed: are the others right?"""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import torch

from potluck import load
from potluck.bench.generation.llama_cpp import FIRST_WORD, write_model
from potluck.bench.harness.models import random_model
from potluck.bench.harness.rows import Row
from potluck.bench.serving.clients import ROUTE, in_clients, stream
from potluck.bench.serving.servers import POTLUCK, serving
from potluck.errors import Error
from potluck.models.pretrained import save_model
from potluck.models.streamers import continuation

_CLIENTS = 32
_CACHE_TOKENS = 4096  # Too few for all the clients, so some wait.
_DISTINCT = 200
_FLAT = 1.02
_MALFORMED = [
    b'{"prompt": [3, 4',
    b'{"prompt": [99999]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "x": 1}',
    b"\xff",
]


class _Case(NamedTuple):
    body: dict[str, Any] | bytes  # Bytes are malformed.
    text: str | None = None  # The right reply. Without one, the client leaves at the first token.


def rows(count: int) -> Iterator[Row]:
    draws = random.Random(0)
    with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
        good = _good_cases(Path(folder), min(count, _DISTINCT), draws)
        bad = [*map(_Case, _MALFORMED), *[_Case({"prompt": [5] * 90, "max_tokens": 900})] * len(_MALFORMED)]
        cases = [draws.choice(bad if i % 10 == 9 else good) for i in range(count)]
        flags = ["--model", folder, "--devices", "cpu", "--cache-tokens", _CACHE_TOKENS]
        with serving([*POTLUCK, *flags]) as server:
            front, passed, sizes = psutil.Process(server.process.pid), [], []
            for part in (cases[: count // 4], cases[count // 4 :]):
                passed += in_clients(server.url, _CLIENTS, _passes, part)
                sizes.append(sum(each.memory_info().rss for each in (front, *front.children())) / 2**20)
    wrong, case = passed.count(False), f"{count:,} requests, a tenth cut off or malformed"
    yield Row(case, "wrong answers", wrong, target="none", met=not wrong, device="cpu")
    yield Row(f"{case}, memory", "MiB", sizes[1], "after a quarter", sizes[0], _FLAT, True, device="cpu")


def _good_cases(folder: Path, count: int, draws: random.Random) -> list[_Case]:
    """Saves the model. Prompts often begin alike, and transformers gives the right replies."""
    write_model("tiny", folder / "words.gguf")
    tokenizer, model = load(folder / "words.gguf")[1], random_model("tiny", torch.float32)
    generator = torch.Generator().manual_seed(0)
    for matrix in (each for each in model.parameters() if each.dim() == 2):
        matrix.data.normal_(0, 0.2, generator=generator)  # With smaller ones it would repeat its last token.
    # The tokens of single bytes are left out, since how invalid UTF-8 reads depends on where it is cut.
    model.generation_config.suppress_tokens = list(range(FIRST_WORD))
    save_model(model, folder)
    tokenizer.save_pretrained(folder)
    barred = dict.fromkeys(map(str, range(FIRST_WORD)), -100)
    words = range(FIRST_WORD, model.config.vocab_size)
    starts, cases = [draws.choices(words, k=length) for length in (0, 0, 70, 200)], []
    for _ in range(count):
        prompt, new = (
            draws.choice(starts) + draws.choices(words, k=draws.randint(1, 200)),
            draws.randint(1, 24),
        )
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=new, do_sample=False)[0, len(prompt) :]
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "logit_bias": barred}
        cases.append(_Case(body, continuation(tokenizer, prompt[-4:], reply.tolist())))
    return cases


async def _passes(session: aiohttp.ClientSession, case: _Case) -> bool:
    if isinstance(case.body, bytes):
        async with session.post(ROUTE, data=case.body) as response:
            return response.status == 400 and "message" in json.loads(await response.read())["error"]
    if case.text is None:
        async with session.post(ROUTE, json=case.body | {"stream": True, "ignore_eos": True}) as response:
            return (await response.content.readline()).startswith(b"data: ")
    try:
        return (await stream(session, case.body)).text == case.text
    except Error:
        return False
