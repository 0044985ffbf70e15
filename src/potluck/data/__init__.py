"""From files of text to samples of tokens. Start at `corpus.py`, then `store.py`."""
