"""From files of text to batches of tokens, in constant memory.

In the order in which the data flows: `sources` finds the files, `files` decodes one, and `containers/` reads
its values. `columns` and `shapes` make `records` of those, and `corpus` reads them all. `tokenizing` turns
them into tokens with one of `tokenizers`, `store` keeps those on disk, and `samples` and `packing` make
batches of them. Start at `corpus.py`.
"""
