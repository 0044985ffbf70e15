"""With `wrap` as the only change, each framework trains as on the CPU, and torch computes no product."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from models.tiny_models import byte_pair_tokenizer, prose, save_gpt2
from torch import nn
from torch.nn import functional as F
from wrapping.loops import DEVICE, batch, llama, products_on_the_host, same_as_plain, tokens

import potluck
from potluck.wrapping.methods import wrappings_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
# Adam would magnify the rounding errors of gradients that are next to nothing.
STEPS = {"max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 1e-4, "per_device_train_batch_size": 2}


@pytest.fixture(autouse=True)
def fresh_accelerator(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def on_the_device(loop, make, allowed=lambda products: not products, **options):
    def counted(model):
        with products_on_the_host() as products:
            result = loop(model)
        assert allowed(products) == bool(wrappings_of(model)), products
        return result

    return same_as_plain(counted, make, **{"atol": 1e-4, "rtol": 1e-3} | options)


def logged(trainer, *names):
    return [entry[name] for entry in trainer.state.log_history for name in names if name in entry]


@pytest.mark.parametrize("optimizer", [None, (potluck.AdamW4bit, {"lr": 0.01, "eps": 1e-4})])
@pytest.mark.sweep(keep=1)
def test_the_transformers_trainer_trains_evaluates_saves_and_resumes_an_adapter(tmp_path, optimizer):
    import peft
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in tokens(shape=(16, 12))["input_ids"]]
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    def loop(model):
        folder = tmp_path / str(bool(wrappings_of(model)))
        arguments = TrainingArguments(folder, save_steps=2, gradient_accumulation_steps=2, **STEPS, **QUIET)
        ends = []
        for checkpoint in (None, str(folder / "checkpoint-2")):
            trainer = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
            trainer.train(resume_from_checkpoint=checkpoint)
            ends.append([p.detach().clone() for p in model.parameters() if p.requires_grad])
        assert all(map(torch.equal, *ends))
        return logged(trainer, "loss", "grad_norm"), trainer.evaluate(data[:4])["eval_loss"]

    on_the_device(loop, lambda: peft.get_peft_model(llama(layers=1), config))


def only_the_first_calls_head(products):
    """TRL puts a `forward` in the place of ours. It is noticed when it first calls the backbone."""
    return len(products) <= 4 and all(any(320 in shape for shape in each) for each in products)


@pytest.mark.parametrize(("adapter", "bf16"), [(True, False), (False, True)])
@pytest.mark.sweep(keep=1)
def test_trl_fine_tunes_with_its_own_forward(tmp_path, adapter, bf16):
    """Under bf16, accelerate replaces `forward` once more, and each side rounds in its own way."""
    import datasets
    import peft
    import trl

    data = datasets.Dataset.from_dict({"text": [prose(12, seed) for seed in range(6)]})

    def loop(model):
        arguments = trl.SFTConfig(tmp_path, save_strategy="no", bf16=bf16, max_length=8, **STEPS, **QUIET)
        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM") if adapter else None
        trainer = trl.SFTTrainer(
            model, arguments, train_dataset=data, processing_class=byte_pair_tokenizer(), peft_config=config
        )
        trainer.train()
        return logged(trainer, "loss", "grad_norm", "entropy", "mean_token_accuracy")

    on_the_device(loop, lambda: llama(320, 1), only_the_first_calls_head, **{"atol": 2e-2} if bf16 else {})


@pytest.mark.sweep
def test_trl_learns_preferences_against_the_model_without_its_adapter(tmp_path):
    import datasets
    import peft
    import trl

    columns = {"prompt": 3, "chosen": 2, "rejected": 4}
    data = datasets.Dataset.from_dict(
        {k: [prose(n, 9 * n + i) + " " for i in range(6)] for k, n in columns.items()}
    )

    def loop(model):
        arguments = trl.DPOConfig(
            tmp_path, save_strategy="no", bf16=False, pad_to_multiple_of=32, **STEPS, **QUIET
        )
        trainer = trl.DPOTrainer(
            model,
            args=arguments,
            train_dataset=data,
            processing_class=byte_pair_tokenizer(),
            peft_config=peft.LoraConfig(r=4, task_type="CAUSAL_LM"),
        )
        trainer.train()
        return logged(trainer, "loss", "grad_norm", "rewards/margins")

    assert on_the_device(loop, lambda: llama(320, 1), only_the_first_calls_head)[-1] != 0


def test_lightning_fits_and_validates(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

        def training_step(self, batch):
            return F.cross_entropy(self.layers(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("held_out", self.training_step(batch))

        def configure_optimizers(self):
            return potluck.AdamW4bit(self.parameters(), lr=0.01)

    def loop(model):
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch(rows=16)), batch_size=8)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, gradient_clip_val=0.1, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(model, data, data)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        return (
            trainer.callback_metrics["held_out"],
            saved["state_dict"],
            saved["optimizer_states"][0]["state"],
        )

    on_the_device(loop, Classifier)


def descend(model, loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return losses


@pytest.fixture
def timm():
    """It imports torchvision for its data loaders, which are not used here."""
    names = ("", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".datasets", ".transforms")
    missing = importlib.util.find_spec("torchvision") is None
    absent = {
        f"torchvision{name}": mock.MagicMock() for name in (*names, ".transforms.functional") if missing
    }
    for module in absent.values():
        module.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (nn.Module,), {})
    sys.modules.update(absent)
    try:
        return importlib.import_module("timm")
    finally:
        for name in absent:
            del sys.modules[name]


def test_a_timm_classifier_trains(timm):
    images, labels = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(4)
    on_the_device(
        lambda model: descend(model, lambda: F.cross_entropy(model(images), labels)),
        lambda: timm.create_model("test_vit", num_classes=4, img_size=32, depth=1),
    )


def test_a_diffusers_unet_learns_to_denoise():
    import diffusers

    def make():
        blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
        sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
        return diffusers.UNet2DModel(8, **blocks, **sizes)

    def loop(model):
        def loss():
            noise, steps = torch.randn(2, 3, 8, 8), torch.randint(1000, (2,))
            noisy = diffusers.DDPMScheduler().add_noise(torch.ones(2, 3, 8, 8), noise, steps)
            return F.mse_loss(model(noisy, steps).sample, noise)

        return descend(model, loss)

    on_the_device(loop, make)


def test_sentence_transformers_trains_and_encodes(tmp_path):
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=320, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer = byte_pair_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    data = datasets.Dataset.from_dict(
        {k: [prose(6, i + n) for i in range(6)] for n, k in ((0, "a"), (9, "b"))}
    )

    def loop(model):
        arguments = st.SentenceTransformerTrainingArguments(
            tmp_path / "run", save_strategy="no", **STEPS, **QUIET
        )
        trainer = st.SentenceTransformerTrainer(
            model, arguments, data, loss=MultipleNegativesRankingLoss(model)
        )
        trainer.train()
        return logged(trainer, "loss", "grad_norm"), torch.from_numpy(model.encode(["a cat", "the red dog"]))

    def only_similarities(products):
        return all(shapes[0][0] == 2 and len(shapes[0]) == 2 for shapes in products)

    on_the_device(loop, lambda: st.SentenceTransformer(str(tmp_path), device="cpu"), only_similarities)


@pytest.mark.parametrize("name", ["own_loop", "own_lightning", "own_trainer"])
@pytest.mark.sweep(keep=1)
def test_the_example_learns(name, tmp_path, monkeypatch, capsys, traffic):
    save_gpt2(tmp_path / "base", n_positions=64)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, DEVICE, "base"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    first, last = map(float, capsys.readouterr().out.splitlines()[-1].split()[-3::2])
    assert last < first and traffic.runs
