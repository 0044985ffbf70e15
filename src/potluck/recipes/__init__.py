"""Whole jobs, put together from the layers below: fine-tuning, alone or among peers, and a survey of devices.

Start at `job.py`, which turns `options` into a checked `Job` with its `base_model`, tokens, `optimizer` and
output `folder`. `finetune` runs it and writes its `metrics` and `plot`; `peer_jobs` runs it on several peers.
"""
