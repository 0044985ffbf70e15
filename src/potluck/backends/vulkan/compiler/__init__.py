"""From ATen operations to shader dispatches, with no device. Start at `lowering.py`.

The rules in `ops/` rewrite each operation into `nodes`. `fusion` gathers those into `terms`: element-wise
steps over strided `views`. A term with a destination is a `program`. `kernels`, `matmul` and `row_sums`
choose the shader that runs it, which gives a `dispatch`. `ordering` and `routines` put dispatches in order.
"""
