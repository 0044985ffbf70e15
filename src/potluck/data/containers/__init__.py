"""The kinds of file that hold records. Each reader gives pairs of a place, such as "line 3", and a value.

`json_text` reads JSON Lines and JSON arrays, `delimited` CSV and TSV, and `columnar` Parquet and Arrow.
`splits` tells a data set's training files from its others, and fetches one that is given by name.
"""
