"""Corpora, tokenizers and language models. The only importer of transformers."""
