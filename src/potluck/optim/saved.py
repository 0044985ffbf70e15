"""Check a state dict, ours or torch.optim.AdamW's, and fit it to an optimizer's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from potluck.optim.codecs import FORMATS
from potluck.optim.state import FORMAT_VERSION, fitted, form_of

Group = dict[str, Any]
_TORCH_ONLY = {"amsgrad", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


def check_options(group: Mapping[str, Any]) -> None:
    lr, betas = group["lr"], group["betas"]
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"A tensor lr must have one element, not {lr.numel()}.")
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < float("inf"):
            raise ValueError(f"{name} must be finite and at least 0, not {group[name]}.")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, not {betas}.")
    if group["codes"] not in FORMATS:
        raise ValueError(f'codes must be "log" or "classic", not {group["codes"]!r}.')
    if group.get("amsgrad"):
        raise ValueError("AdamW4bit has no amsgrad. Leave it out, or use torch.optim.AdamW.")


def fit_state_dict(
    saved: Mapping[str, Any], groups: Sequence[Group]
) -> tuple[list[Group], dict[Tensor, Any]]:
    """The saved groups' options, and each parameter's state. Raises before anything has changed."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f'An optimizer\'s state dict has "state" and "param_groups", but this has {list(saved)[:5]}. '
            "Pass what optimizer.state_dict() returned."
        )
    theirs, ours = ([len(group["params"]) for group in side] for side in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"The state dict has groups of {theirs} parameters, but this optimizer has {ours}. "
            "Build the optimizer as it was built when the state was saved."
        )
    options = [_options(source, group) for source, group in zip(saved["param_groups"], groups, strict=True)]
    slots = (
        (index, param, source["codes"])
        for source, group in zip(options, groups, strict=True)
        for index, param in zip(source["params"], group["params"], strict=True)
    )
    states = {
        param: fitted(saved["state"][index], param, form_of(param, codes), position, copy=True)
        for position, (index, param, codes) in enumerate(slots)
        if saved["state"].get(index)
    }
    return options, states


def _options(source: Mapping[str, Any], group: Group) -> Group:
    version = source.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This optimizer state has format version {version}, and this potluck reads version "
            f"{FORMAT_VERSION}. Upgrade potluck."
        )
    if missing := {"lr", "betas", "eps", "weight_decay"} - source.keys():
        raise ValueError(
            f"The state dict's groups lack {sorted(missing)}, so it is not from AdamW4bit or "
            "torch.optim.AdamW. Load one of those, or start a new optimizer."
        )
    if source["weight_decay"] and not source.get("decoupled_weight_decay", True):
        raise ValueError(
            "The state dict is from torch.optim.Adam with weight decay, which is not AdamW's. "
            "Set its groups' weight_decay to 0, or decoupled_weight_decay to True, and load it again."
        )
    options = {"maximize": False, "codes": group["codes"], "format_version": FORMAT_VERSION, **source}
    check_options(options)
    return {key: value for key, value in options.items() if key not in _TORCH_ONLY}
