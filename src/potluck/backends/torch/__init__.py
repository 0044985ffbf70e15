"""The CPU, CUDA and ROCm, through torch's own operations. Start at `codegen.py`, then `cpu.py`."""
