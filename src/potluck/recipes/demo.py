"""What a job uses when it is given no data, and a sample of what a small model has learnt."""

from pathlib import Path

import torch

from potluck.errors import Error
from potluck.models.small_model import SmallTransformer

NAME = "Python's reference manual (pydoc_data.topics)"
STEPS = 400


def write_manual(folder: Path) -> Path:
    """The manual that comes with CPython, as a text file."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise Error("This Python has no pydoc_data to train on. Give --data a text file.") from None
    # Topics repeat one another's sections, which would put held-out text in the training data.
    paragraphs = dict.fromkeys(part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    path = folder / "manual.txt"
    path.write_text("\n\n".join(filter(None, paragraphs)), "utf-8")
    return path


@torch.no_grad()
def continue_tokens(model: SmallTransformer, prompt: list[int], *, end: int, seed: int) -> list[int]:
    """The prompt and up to 300 sampled tokens after it."""
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt)
    while len(tokens) < len(prompt) + 300 and tokens[-1:] != [end]:
        logits = model(torch.tensor([tokens[-model.shape.context :]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.6).softmax(-1), 1, generator=generator)))
    return tokens
