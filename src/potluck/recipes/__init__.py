"""Whole jobs, put together from the layers below: fine-tuning, alone or among peers, and a survey of devices.

Start at `job.py`, which turns `options` into a checked `Job` with its `base_model`, `adapter`, `job_data`,
`optimizer` and output `folder`. `finetune` plans its `memory`, runs it, and writes its `metrics` and `plot`;
`peer_jobs` runs it on several peers. `export` measures a converted model on the run's `held_out` samples.
"""
