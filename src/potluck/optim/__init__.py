"""The 4-bit AdamW: its state format, reference and kernels."""
