"""Worker processes on one machine, and the collectives between workers. It knows nothing of training.

Start at `monitor.py`, whose `Monitor.run` has every worker call a function, and `worker.py`, its other end.
`launcher.py` and `forkserver.py` start the processes, `shared_pickle.py` hands them large values without a
copy, and `process_group.py` connects them to each other.
"""
