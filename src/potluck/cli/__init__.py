"""The `potluck` command: flags in, tables and progress out. The work itself is done in the layers below.

Start at `app.py`, which gathers the modules of `commands/` and `benchmarks/`. The commands that train share
the `job_*` modules, those that generate share `layout_flags`, and all print through `output`.
"""
