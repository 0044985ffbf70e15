"""From a model to a schedule, with no device open: `trace/`, `passes/`, `sharding/`, then `planning/`."""
