"""A function unit that holds real memory on its device, and takes more during a call."""

import torch


def load(device, weights=0):
    held = torch.ones(weights, dtype=torch.uint8, device=device)
    return lambda more: len(held) + len(torch.empty(more, dtype=torch.uint8, device=device))
