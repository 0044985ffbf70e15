"""transformers' Trainer with a LoRA adapter on any GPU: python own_trainer.py [DEVICE [MODEL]]

MODEL is whatever potluck.load takes, such as a GGUF file, which stays quantized.
"""

import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

import potluck

name = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = potluck.load(name, dtype=torch.float32)  # Most CPUs are many times slower in bfloat16.
model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
model = potluck.wrap(model, devices=sys.argv[1] if sys.argv[1:] else "auto")

tokens = torch.tensor(tokenizer(topics["class"])["input_ids"][:256]).view(8, 32)  # from Python's manual
data = [{"input_ids": row, "labels": row} for row in tokens]
# To the Trainer it is a CPU model.
arguments = TrainingArguments("tuned", use_cpu=True, max_steps=10, learning_rate=1e-3, logging_steps=1)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
