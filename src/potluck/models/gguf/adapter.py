"""Write a LoRA adapter as the GGUF file that llama.cpp's --lora takes."""

from pathlib import Path
from typing import Any

from torch import Tensor

from potluck.errors import Error
from potluck.models.adapters.lora import adapted_layers, import_peft
from potluck.models.gguf.configuration import architecture_of_model
from potluck.models.gguf.layout import place_of
from potluck.weights import gguf


def write_adapter_file(model: Any, path: Path) -> None:
    """In float32, so that nothing is rounded. Rows are in the order that they have in the base's file."""
    base, settings = model.get_base_model(), model.active_peft_config
    if len(model.active_adapters) > 1 or settings.peft_type != "LORA":
        raise _refusal("it is not one LoRA adapter")
    saved = import_peft().get_peft_model_state_dict(
        model, adapter_name=model.active_adapter, save_embedding_layers=False
    )
    if others := [name for name in saved if not name.endswith(("_A.weight", "_B.weight", "g_A", "g_B"))]:
        raise _refusal(f"it also has {others[0].removeprefix('base_model.model.')}")
    config = base.config.get_text_config()
    architecture, alpha = architecture_of_model(config), float(settings.lora_alpha)
    embedding, output = base.get_input_embeddings(), base.get_output_embeddings()
    tensors: dict[str, Tensor] = {}
    for name in adapted_layers(model):
        layer, adapter = base.get_submodule(name), model.active_adapter
        if adapter not in layer.r:
            continue
        if hasattr(layer, "parameter_name") or adapter in layer.lora_variant or layer.merged:
            raise _refusal(f"its {name} is not a plain LoRA of a linear layer, or is merged already")
        if layer in (embedding, output) and embedding.weight is output.weight:
            raise _refusal(f"it adapts {name}, whose weights are both the embedding and the output layer")
        own = name.replace("model.language_model.", "model.") + ".weight"
        place = place_of(architecture, config, own, tuple(layer.weight.shape))
        if place is None or place.names[0].startswith("position_embd"):
            raise _refusal(f"llama.cpp's {architecture.name} has no place for its {name}")
        if layer is embedding:
            a, b = layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        # llama.cpp scales by alpha / rank. Any other scaling, as rsLoRA's or a layer's own, goes into B.
        b = b.detach().float() * (layer.scaling[adapter] * b.shape[1] / alpha)
        tensors[f"{place.names[0]}.lora_a"] = a.detach().float().cpu()
        tensors[f"{place.names[0]}.lora_b"] = place.file_order(b).reshape(b.shape).cpu()
    metadata = {
        "general.architecture": architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    listed = {name: ("F32", tuple(tensor.shape)) for name, tensor in tensors.items()}
    gguf.write(path, metadata, listed, (tensor.flatten() for tensor in tensors.values()))


def _refusal(reason: str) -> Error:
    return Error(f"llama.cpp's --lora cannot take this adapter: {reason}. Merge it into its base instead.")
