"""`potluck serve`: HTTP in, jobs to the replicas' processes, events out. Start at `app.py`."""
