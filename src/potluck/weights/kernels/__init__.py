"""The CPU's kernels for quantized weights. Start at `cpu.py`, then `csrc/unpack.h`."""
