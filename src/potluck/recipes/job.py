"""Prepare a language-model job: check everything, tokenize the data, and settle the defaults."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from potluck.data.packing import PackedRows
from potluck.data.samples import StoreSubset
from potluck.devices.vulkan import adapters
from potluck.errors import OutOfMemory
from potluck.recipes import adapter, demo, memory
from potluck.recipes.base_model import BaseModel, byte_base, pretrained_base
from potluck.recipes.folder import RunFolder
from potluck.recipes.job_data import Listener, Samples, Sources, make_samples, open_sources
from potluck.recipes.optimizer import RateSchedule, Scheduler, build_optimizer
from potluck.recipes.options import RECOMPUTE, JobOptions
from potluck.storage.disk import scratch_folder
from potluck.training.parallel.choice import choose_layout, names_replicas, replica_layout

# AMD's architectures that have matrix units for bf16.
_AMD_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that training needs. With no `folder`, nothing is kept."""

    options: JobOptions
    base: BaseModel
    sources: Sources
    samples: Samples
    folder: RunFolder | None
    devices: list[str]
    precision: str
    batch_size: int  # of `data`, whose samples may be rows of several examples
    epochs: int | None
    schedule: RateSchedule

    @property
    def data(self) -> StoreSubset | PackedRows:
        return self.samples.data

    @property
    def eval_data(self) -> StoreSubset | PackedRows | None:
        return self.samples.eval_data

    @property
    def has_chats(self) -> bool:
        return self.sources.corpus.has_chats

    def train_options(self) -> dict[str, Any]:
        """Keyword arguments for `potluck.train`, to follow the model, the data and `next_token_loss`."""
        options, steps = self.options, self.schedule.steps
        eval_every = options.eval_every or min(max(-(-steps // 8), 10), 500)
        chosen = {"epochs": self.epochs} if self.epochs else {"steps": steps}
        return {
            **chosen,
            "batch_size": self.batch_size,
            "micro_batch_size": options.micro_batch_size,
            "devices": options.devices,
            **({"replicas": options.replicas} if options.replicas else {}),  # Peers have no such option.
            "shares": options.shares,
            "memory": None if options.memory is None else memory.limits(options, self.devices),
            "recompute": RECOMPUTE[options.recompute],
            "optimizer": partial(build_optimizer, name=options.optimizer, weight_decay=options.weight_decay),
            "scheduler": partial(Scheduler, schedule=self.schedule),
            "max_norm": options.max_norm or None,
            "precision": "bf16" if self.precision == "bf16" else None,
            "seed": options.seed,
            "collate_fn": self.samples.collate_fn,
            "eval_data": self.eval_data,
            "eval_first": bool(self.eval_data),
            "eval_every": eval_every if self.eval_data else None,
            "patience": options.patience,
            "checkpoint_dir": self.folder.checkpoints if self.folder else None,
            "checkpoint_every": options.checkpoint_every,
        }


def with_job_that_fits(options: JobOptions, listener: Listener, work: Callable[[Job], T]) -> T:
    """`work(job)`. Where the longest example decides the length and is too long for the memory, that does."""
    with prepare_job(options, listener) as job:
        try:
            return work(job)
        except OutOfMemory as error:
            length, begun = (
                getattr(error, "remedies", {}).get("seq_len"),
                job.folder and job.folder.has_checkpoint,
            )
            if not (length and job.base.lora) or job.options.seq_len or begun:
                raise
    listener.note(f"Rows of {job.samples.seq_len:,} tokens do not fit in memory, so --seq-len is {length:,}.")
    del job
    with prepare_job(options, listener, fitted_seq_len=length) as job:
        return work(job)


@contextmanager
def prepare_job(options: JobOptions, listener: Listener, fitted_seq_len: int | None = None) -> Iterator[Job]:
    """The job, with its folder claimed. Quick checks come first, and the folder is made after them."""
    if names_replicas(options.replicas, options.devices):
        layout = replica_layout(options.replicas, options.shares, None)
    else:
        layout = choose_layout(options.devices, options.shares, say=lambda text: None)
    devices = [device for worker in layout.devices for device in worker.split("+")]
    memory.limits(options, devices)
    folder = RunFolder(options.out) if options.out else None
    marker = folder.check() if folder else {}
    resumed = marker if folder and folder.has_checkpoint else None
    folder = None if options.plan else folder
    fitted_seq_len = resumed.get("fitted_seq_len") if resumed else fitted_seq_len
    options = replace(options, seq_len=options.seq_len or fitted_seq_len)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        sources = open_sources(options, resumed, scratch, listener)
        precision = options.precision
        if precision == "auto":  # A run that began in fp32 on Vulkan goes on so.
            precision = best_precision(devices, vulkan=resumed is None or resumed.get("precision") == "bf16")
        if options.model is None:
            base = byte_base(options.seq_len, options.seed)
        else:
            base = pretrained_base(
                options.model, options.seq_len, options, devices, exact=precision == "fp32"
            )
        batch_size = options.batch_size or base.batch_size
        names = {"model": base.name, "data": sources.name}
        if folder:
            run = {
                "model": base.digest,
                **adapter.identity(base.lora),
                **sources.identity(options, base),
                "--batch-size": batch_size,
                "--seed": options.seed,
                "--optimizer": options.optimizer,
            }
            stack.enter_context(folder.claimed())
            folder.check_same_run(run, names)
            settled = {"precision": precision, "fitted_seq_len": fitted_seq_len}
            folder.mark(run=run, names=names, **settled, reading=sources.corpus.rules)
        tokens = (folder.path if folder else scratch) / "tokens"
        samples = make_samples(sources, base, options, devices, tokens, listener)
        if options.patience and not samples.eval_data:
            raise ValueError("--patience needs held-out samples, and there are too few. Give --eval-data.")
        steps = options.steps or (None if options.data or options.epochs else demo.STEPS)
        epochs = None if steps else options.epochs or 1
        steps = steps or -(-(epochs or 1) * len(samples.data) // samples.batch_size)
        warmup = min(100, steps // 10) if options.warmup_steps is None else options.warmup_steps
        yield Job(
            options=options,
            base=base,
            sources=sources,
            samples=samples,
            folder=folder,
            devices=devices,
            precision=precision,
            batch_size=samples.batch_size,
            epochs=epochs,
            schedule=RateSchedule(options.lr or base.lr, warmup, steps),
        )


def best_precision(devices: list[str], *, vulkan: bool = False) -> str:
    """bf16 where every device multiplies 16-bit matrices faster. Vulkan's count only with `vulkan`."""

    def native(device: str) -> bool:
        if vulkan and device.startswith("vulkan"):
            limits = adapters.adapter(int(device.partition(":")[2])).limits
            packed = limits.fp16_arithmetic and not limits.few_registers
            return not limits.software and bool(limits.cooperative or packed)
        if not device.startswith("cuda"):
            return False
        if torch.version.hip:
            return torch.cuda.get_device_properties(device).gcnArchName.startswith(_AMD_BF16)
        return torch.cuda.get_device_capability(device) >= (8, 0)

    return "bf16" if all(map(native, devices)) else "fp32"
