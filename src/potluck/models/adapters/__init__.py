"""peft's adapters: a new `lora`, its `folder`, which knows the base's `digest`, and `merging`."""
