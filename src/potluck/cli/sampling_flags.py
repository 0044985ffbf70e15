"""The flags that `generate` and `chat` share, for how a reply is chosen."""

import sys
from typing import Annotated, Any

import typer

_LARGEST = 1e30  # Settings reach the devices as 32-bit floats.

Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may be repeated.")
]
Temperature = Annotated[
    float | None,
    typer.Option(min=0, help="0 is greedy.  [default: 0, or 1 with --top-k, --top-p or --min-p]"),
]
TopK = Annotated[
    int | None,
    typer.Option(min=0, help="Sample from so many of the likeliest tokens.  [default: 0, for all]"),
]
TopP = Annotated[
    float | None, typer.Option(min=0, max=1, help="Sample from this much probability.  [default: 1]")
]
MinP = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Leave out tokens below this share of the likeliest's probability."),
]
RepetitionPenalty = Annotated[
    float | None,
    typer.Option(help="Above 1, the text's tokens are less likely again.  [default: the model's, or 1]"),
]
PresencePenalty = Annotated[
    float | None, typer.Option(help="Taken from the score of each token that the reply has used.")
]
FrequencyPenalty = Annotated[
    float | None,
    typer.Option(help="Taken from a token's score for each time that the reply has used it."),
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat.")]


def check_stops(stop: list[str] | None) -> list[str]:
    if "" in (stop or ()):
        raise ValueError("--stop is empty. Give the text that should end the reply.")
    return stop or []


def options(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    repetition_penalty: float | None,
    presence_penalty: float | None,
    frequency_penalty: float | None,
    seed: int | None,
) -> dict[str, Any]:
    """For `Program.generate`."""
    filters = _given(top_k=top_k, top_p=top_p, min_p=min_p)
    penalties = _given(
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
    )
    if repetition_penalty is not None and repetition_penalty <= 0:
        raise ValueError(
            f"--repetition-penalty must be above 0, not {repetition_penalty:g}. 1 changes nothing."
        )
    return _sampling(temperature, filters, seed) | penalties


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _given(**options: float | None) -> dict[str, float]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if not abs(value) <= _LARGEST:
            raise ValueError(f"{_flag(name)} must be a finite number of ordinary size, not {value}.")
    return given


def _sampling(temperature: float | None, filters: dict[str, float], seed: int | None) -> dict[str, Any]:
    """The options of `generate`. Every filter is set, or else transformers' or the model's would apply."""
    chosen = _given(temperature=temperature).get("temperature", float(bool(filters)))
    if chosen:
        return {"do_sample": True, "temperature": chosen, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | filters
    if idle := ", ".join(map(_flag, filters | _given(seed=seed))):
        remedy = "Give a --temperature above 0 to sample."
        print(f"Greedy decoding makes no use of {idle}. {remedy}", file=sys.stderr)
    return {}
