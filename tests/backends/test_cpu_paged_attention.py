import random

import pytest
import torch

from potluck.backends.torch.cpu_attention import paged_attention
from potluck.ir.attention import PAGE, PAGED_ATTENTION


@pytest.mark.parametrize("seed", range(24))
def test_paged_attention_equals_its_reference_and_reads_no_slot_that_is_not_seen(seed):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    rows, length, window = choices.randint(1, 3), choices.choice([1, 1, 16]), choices.choice([5, 70, 999])
    order = torch.randperm(4 * rows) if choices.random() < 0.5 else torch.arange(4 * rows)
    pages, step = order.view(rows, 4).int(), choices.choice([1, 1, 7])
    ends = torch.randint(1, 2 * PAGE, (rows, 1)) + step * torch.arange(length)
    ends[-1, choices.randint(0, length) :] = 0
    spans = torch.stack([(ends - window).clamp(min=0), ends], -1).int()
    keys, values = (torch.full((1, 2, 4 * rows * PAGE, depth), torch.nan) for depth in (8, 6))
    for table, own in zip(pages.long(), spans.tolist(), strict=True):
        for places in (torch.arange(*span) for span in own):
            for cache in (keys, values):
                slots = table[places // PAGE] * PAGE + places % PAGE
                cache[:, :, slots] = torch.randn_like(cache[:, :, slots])
    query = torch.randn(1, rows * length, 6, 8).transpose(1, 2)
    arguments = (query, keys, values, pages, spans.flatten(0, 1), 0.4, choices.choice([0.0, 2.0]))
    torch.testing.assert_close(paged_attention(*arguments)[0], PAGED_ATTENTION(*arguments))
