"""Training: one step and one loop, which make the same update on any devices.

Start at `loop.py`, then `step.py`. `api.py` is `potluck.train`. `samples.py` orders the data and `loss.py`
says what a loss is. `replicas/` computes gradients on a device, `parallel/` divides a run among workers, and
`checkpoint/` saves it.
"""
