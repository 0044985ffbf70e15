"""What `/metrics` tells Prometheus."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from potluck.server.replicas import Pool, Replica

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES: dict[str, tuple[str, Callable[[Replica], float]]] = {
    "replica_up": ("1, or 0 if the replica is lost.", lambda each: not each.lost),
    "requests_running": ("Texts in the batch.", lambda each: each.latest.running),
    "requests_waiting": (
        "Texts that wait for a place in the batch or in the cache.",
        lambda each: max(0, len(each.tickets) - each.latest.running),
    ),
    "cache_used_tokens": (
        "Room in the cache that running texts hold.",
        lambda each: each.latest.cache_tokens,
    ),
    "cache_size_tokens": ("Room in the cache.", lambda each: each.load.capacity.cache_tokens),
}


class Metrics:
    def __init__(self, pool: Pool) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="potluck", registry=registry)
        seconds = partial(Histogram, namespace="potluck", registry=registry, buckets=_SECONDS)
        self.requests = counter("requests", "Requests to the model, by how they ended.", ["outcome"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those of them that the cache held already.")
        self.new_tokens = counter("generated_tokens", "Tokens of replies.")
        self.first_token = seconds("time_to_first_token_seconds", "From a request to its first token.")
        self.duration = seconds("request_seconds", "From a request to its last token.")
        for name, (meaning, read) in _GAUGES.items():
            gauge = Gauge(name, meaning, ["replica"], namespace="potluck", registry=registry)
            for number, replica in enumerate(pool.replicas):
                gauge.labels(number).set_function(partial(read, replica))
