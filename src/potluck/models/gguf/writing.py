"""Write a model's contents as a GGUF file. All that can be refused is refused before a weight is read."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from potluck.errors import Error
from potluck.models.contents import Contents, with_progress
from potluck.models.gguf.configuration import architecture_of_model, write_configuration
from potluck.models.gguf.layout import Place, place_of, type_in_file
from potluck.models.gguf.tokenizer import tokenizer_metadata
from potluck.models.meta import skeleton
from potluck.weights import gguf
from potluck.weights.recoding import encoded, unbiased_q8_0


def write_model(contents: Contents, tokenizer: Any, path: Path, mix: str | None) -> None:
    if has_vision := contents.config.model_type == "gemma3":
        contents = _language_model(contents)
    config, architecture = contents.config, architecture_of_model(contents.config)
    places: dict[str, Place] = {}
    for name, tensor in contents.tensors.items():
        if (place := place_of(architecture, config, name, tensor.shape)) is None:
            raise _misfit(name, architecture.name)
        places[name] = place
    names = {each for place in places.values() for each in place.names}
    metadata, tables, again = write_configuration(architecture, config, names)
    expected = {(name, tuple(each.shape)) for name, each in skeleton(again).named_parameters()}
    if odd := expected ^ {(name, each.shape) for name, each in contents.tensors.items()}:
        raise _misfit(min(odd)[0], architecture.name)
    ends = contents.generation_config.eos_token_id
    metadata |= tokenizer_metadata(
        tokenizer, config.vocab_size, [ends] if isinstance(ends, int) else ends or []
    )

    types = {name: type_in_file(architecture, contents, name, place, mix) for name, place in places.items()}
    commonest = Counter(types[name] for name, place in places.items() if place.shape[1:]).most_common()[0][0]
    known, label = gguf.import_gguf().LlamaFileType.__members__, mix or commonest
    codes = [known[key] for key in (f"ALL_{label}", f"MOSTLY_{label}", f"MOSTLY_{label}_M") if key in known]
    metadata |= {"general.quantization_version": 2} | ({"general.file_type": int(codes[0])} if codes else {})
    listed = {name: ("F32", tuple(table.shape)) for name, table in tables.items()}
    listed |= {each: (types[name], place.shape) for name, place in places.items() for each in place.names}

    def tensors() -> Iterator[Tensor]:
        yield from tables.values()
        for name, lazy in with_progress(contents.tensors, f"Writing {path.name}"):
            place, tensor = places[name], lazy.read()
            if tensor.ndim == 1:
                yield place.file_order(tensor.float().cpu() + place.plus_one)
            else:
                tensor, kind = tensor.mT if place.flipped else tensor, types[name]
                rows = unbiased_q8_0(tensor) if lazy.merged and kind == "Q8_0" else encoded(tensor, kind)
                yield from place.file_order(rows).chunk(len(place.names), 1)

    if has_vision:
        warnings.warn(
            f"{path} gets the language model alone, without the part that reads images.", stacklevel=2
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    gguf.write(path, metadata, listed, tensors())


def _language_model(contents: Contents) -> Contents:
    tensors = {
        name.replace("model.language_model.", "model."): each
        for name, each in contents.tensors.items()
        if name.startswith(("model.language_model.", "lm_head."))
    }
    config = copy.deepcopy(contents.config.text_config)
    config.tie_word_embeddings = "lm_head.weight" not in tensors
    config.final_logit_softcapping = None  # The class with vision does not apply it.
    return contents._replace(config=config, tensors=tensors)


def _misfit(tensor: str, architecture: str) -> Error:
    return Error(
        f"The model and llama.cpp's {architecture} differ in {tensor}: one lacks it, or has it in another "
        "shape. Save the model to a folder instead of a GGUF file."
    )
