"""From files of text to batches of tokens, in constant memory.

In the order in which the data flows: `files` decodes a file, `records` parses a line of JSON Lines, `corpus`
reads a whole folder, `tokenizing` turns it into tokens with one of `tokenizers`, `store` keeps those on disk,
and `samples` makes batches of them. Start at `corpus.py`.
"""
