"""Language models and tokenizers, in and out. The only importer of transformers. Start at `pretrained.py`."""
