"""peft's adapters: adding a `lora`, keeping it in a `folder` that knows its base's `digest`, and `merging`."""
