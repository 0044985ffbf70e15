"""Whole jobs, such as fine-tuning on a corpus."""
