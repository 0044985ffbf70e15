"""LoRA on a quantized model, beside peft. Start with `speeds.py`."""
