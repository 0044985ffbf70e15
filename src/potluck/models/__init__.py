"""Language models and tokenizers, in and out. This is the only package that imports transformers.

Start at `pretrained.py`, which opens and saves Hugging Face models. `meta` builds one without its weights,
`decoding` gives it a cache of keys and values for generation, and `streamers` receive the generated tokens.
`loading` and `saving` move a model's `contents` a tensor at a time, to and from folders and `gguf/` files.
`adapters/` go over such a model. `small_model` is the demo's transformer, which needs only torch.
"""
