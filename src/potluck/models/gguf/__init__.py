"""Models and tokenizers from and to GGUF files."""
