"""`potluck bench generate`. `speeds.py` times prompts and decoding, and `layouts.py` shards and replicas."""
