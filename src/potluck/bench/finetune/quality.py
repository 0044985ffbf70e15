"""The held-out loss of `potluck train` on a quantized model, beside peft's on its dequantized weights."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import potluck
from potluck.bench.finetune.trials import Silent
from potluck.bench.harness.rows import Row
from potluck.data.samples import collate, next_token_loss
from potluck.models.pretrained import load_model
from potluck.recipes.demo import write_manual
from potluck.recipes.finetune import run_job
from potluck.recipes.job import Job, prepare_job
from potluck.recipes.options import JobOptions

_BATCH, _LENGTH, _HELD_OUT = 4, 128, 16
_CLOSE = 0.01  # Nats a token.


def rows(model: str, device: str, steps: int) -> Iterator[Row]:
    """Both begin with the same adapter, and read Python's manual in order, at the same rates."""
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        folder = Path(root)
        potluck.save(*potluck.load(model), file := folder / "base.gguf", quantize="q4_k_m")
        potluck.save(*potluck.load(file, dtype=torch.float32), dense := folder / "dense")
        sizes: dict[str, Any] = {
            "steps": steps,
            "batch_size": _BATCH,
            "seq_len": _LENGTH,
            "held_out": _HELD_OUT,
        }
        options = JobOptions(
            model=str(file), data=write_manual(folder), out=folder / "run", devices=device, **sizes
        )
        with prepare_job(options, Silent()) as job:
            result = run_job(job, potluck.train, on_step=lambda _: None, shuffle=False, eval_every=None)
            theirs = _with_peft(job, load_model(str(dense)))
    before, ours = result.eval_history[0].loss, result.eval_history[-1].loss
    case, detail = f"{model}, held-out loss after {steps} steps", f"{before:.4f} before"
    close = abs(ours - theirs) <= _CLOSE
    yield Row(
        case, "nats", ours, "peft, dequantized", theirs, f"within {_CLOSE}", True, detail, close, device
    )


def _with_peft(job: Job, base: Any) -> float:
    peft = import_module("peft")
    adapted: Any = job.base.model
    model = peft.get_peft_model(
        base, replace(adapted.active_peft_config, base_model_name_or_path=None)
    ).train()
    peft.set_peft_model_state_dict(
        model, peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=job.options.weight_decay)

    def loss(data: Any, first: int, count: int) -> torch.Tensor:
        total, tokens = next_token_loss(
            model, collate([data[i % len(data)] for i in range(first, first + count)])
        )
        return total / tokens

    for step in range(job.schedule.steps):
        optimizer.param_groups[0]["lr"] = job.schedule.rate(step + 1)
        loss(job.data, step * _BATCH, _BATCH).backward()
        torch.nn.utils.clip_grad_norm_(trained, job.options.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.eval()
        return loss(job.eval_data, 0, _HELD_OUT).item()
