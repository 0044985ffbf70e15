"""`potluck.plan_training`: the plan that `potluck.train` would follow, made from shapes alone."""

import inspect
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from potluck.devices.sizes import memory_limits
from potluck.training.api import train
from potluck.training.loss import LossFn, resolve_loss_fn
from potluck.training.models import own_model
from potluck.training.parallel.choice import choose_layout, names_replicas, replica_layout
from potluck.training.planning.crowding import may_not_fit
from potluck.training.planning.host import check_host
from potluck.training.planning.plan import TrainingPlan
from potluck.training.randomness import preserved_randomness
from potluck.training.reading.loaders import resolve_data
from potluck.training.settings import Settings
from potluck.training.stages.choice import fastest_layout, plan_layout
from potluck.training.task import TrainingTask


def plan_training(
    model: nn.Module | Callable[[], nn.Module], data: Any, loss_fn: LossFn | None = None, **options: Any
) -> TrainingPlan:
    """What `train` would hold on each device, and how long a step would take. It takes `train`'s options.

    >>> data = [(torch.ones(256), torch.ones(256))] * 64
    >>> plan = plan_training(
    ...     nn.Linear(256, 256, bias=False), data, lambda model, batch: (model(batch[0]) - batch[1]).mean(),
    ...     devices="cpu", memory="16MiB",
    ... )
    >>> plan.weight_bytes, plan.micro_batch_size
    ([262144], [32])

    No device memory is taken, and the model is traced but never run. A job that does not fit raises a
    `MemoryError` that says by how much, and whose `remedies` are the options that would make it fit.
    """
    arguments = inspect.signature(train).bind(model, data, loss_fn, **options)
    arguments.apply_defaults()
    given = arguments.arguments
    if given["steps"] is None and given["epochs"] is None:
        given["steps"] = 1
    named = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    data, settings, _ = resolve_data(data, named)
    notes: list[str] = []
    with torch.inference_mode(False), torch.enable_grad(), preserved_randomness():
        owned = own_model(model, settings.seed, for_plan=True)
        task = TrainingTask(owned, data, resolve_loss_fn(owned, loss_fn), settings, None)
        if names_replicas(given["replicas"], given["devices"]):
            layout, planned = replica_layout(given["replicas"], given["shares"], settings.memory), None
        else:
            layout = choose_layout(given["devices"], given["shares"], notes.append, owned)
            layout = replace(layout, limits=tuple(memory_limits(settings.memory, len(layout.devices))))
            planned = fastest_layout(task, layout, notes.append) if may_not_fit(task, layout) else None
        layout, plan, _ = planned or plan_layout(task, layout)
    if len(layout.devices) > 1 and layout.shares is None:
        notes.append("Shares follow the workers' speeds, and a worker whose share grows plans again.")
    check_host(", ".join(plan.devices), sum(plan.host_bytes), trains_there=True)
    return replace(plan, notes=[*plan.notes, *notes])
