"""Save and resume under the frameworks that people train with."""

import pytest
import torch
from optim.runs import network, same_weights, steps

from potluck import AdamW4bit


@pytest.fixture
def accelerator(device, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    yield device.type
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_transformers_trainer_resumes_bit_for_bit(tmp_path, accelerator):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 8, (32, 16))]

    def run(resume):
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2, attn_implementation="eager")
        arguments = TrainingArguments(
            tmp_path / str(bool(resume)),
            max_steps=8,
            save_steps=4,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            use_cpu=accelerator == "cpu",
        )
        optimizer = AdamW4bit, {"lr": 1e-2}
        trainer = Trainer(
            GPT2LMHeadModel(config), arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole, resumed = run(None), run(str(tmp_path / "False" / "checkpoint-4"))
    assert whole.state.log_history[7]["loss"] < whole.state.log_history[0]["loss"]
    assert any("log_codes" in state for state in resumed.optimizer.state.values())
    assert same_weights(whole.model, resumed.model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_lightning_resumes_bit_for_bit(tmp_path, device, precision):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def training_step(self, x):
            return (self.layers(x) - x).square().mean()

        def configure_optimizers(self):
            return AdamW4bit(self.parameters(), lr=1e-2)

    data = torch.utils.data.DataLoader(torch.randn(32, 65), batch_size=8)

    def run(epochs, resume=None):
        quiet = dict(
            logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
        )
        trainer = lightning.Trainer(
            accelerator=device.type, devices=1, max_epochs=epochs, precision=precision, **quiet
        )
        trainer.fit(Module(), data, ckpt_path=resume)
        return trainer

    half = run(1)
    half.save_checkpoint(tmp_path / "half.ckpt")
    whole, resumed = run(2), run(2, tmp_path / "half.ckpt")
    assert same_weights(whole.model, resumed.model) and not same_weights(whole.model, half.model)


@pytest.mark.filterwarnings("ignore")
def test_torch_distributed_checkpoint_resumes_bit_for_bit(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, other = network(), network()
    optimizer, resumed = AdamW4bit(model.parameters()), AdamW4bit(other.parameters())
    steps(model, optimizer, range(3))
    checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(other, resumed), strict=True))
    checkpoint.load(state, checkpoint_id=tmp_path)
    set_state_dict(other, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert steps(model, optimizer, range(3, 6)) == steps(other, resumed, range(3, 6))
    assert same_weights(model, other)
