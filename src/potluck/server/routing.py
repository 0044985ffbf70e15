"""Which replica would finish a job soonest."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from potluck.inference.serving.messages import Capacity
from potluck.ir.attention import PAGE

_USUAL_REPLY = 256  # Tokens.


def page_hashes(tokens: Sequence[int]) -> list[int]:
    """One for each whole page, which depends on the pages before it too."""
    hashes = [0]
    for end in range(PAGE, len(tokens) + 1, PAGE):
        hashes.append(hash((hashes[-1], *tokens[end - PAGE : end])))
    return hashes[1:]


@dataclass
class Load:
    """What the server knows of a replica's work."""

    capacity: Capacity
    jobs: int = 0
    tokens: int = 0  # Of those jobs' prompts.
    unread: int = 0  # Of the prompts that have no reply yet.
    _pages: OrderedDict[int, None] = field(default_factory=OrderedDict)  # Those probably in its cache.

    def seconds(self, hashes: Sequence[int], prompt: int, reply: int) -> float:
        """Until such a job would end. Each job in the batch adds about a prompt's token to a step."""
        capacity = self.capacity
        known = PAGE * next((i for i, page in enumerate(hashes) if page not in self._pages), len(hashes))
        step = capacity.step_seconds + min(self.jobs, capacity.batch - 1) * capacity.prompt_seconds
        crowding = (self.tokens + prompt - known) / capacity.cache_tokens if capacity.cache_tokens else 0
        turns = max(1, (self.jobs + 1) / capacity.batch, crowding)
        return (self.unread + prompt - known) * capacity.prompt_seconds + turns * min(
            reply, _USUAL_REPLY
        ) * step

    def remember(self, hashes: Sequence[int]) -> None:
        for page in reversed(hashes):  # The cache gives up a text's last pages first.
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) > self.capacity.cache_tokens // PAGE:
            self._pages.popitem(last=False)
