"""Small PyTorch modules for the tests of `octavo.torch`, and how near their results must be."""

import torch
from torch import nn

from tests.compare import assert_within


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))


def assert_near(got, want, share=0.02):
    """Within a share of the largest wanted value, which allows for 8-bit weights."""
    assert got.dtype == want.dtype
    assert_within(got.detach().float(), want.detach().float(), share * want.abs().max().item())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 64)
        self.places = nn.Embedding(8, 64)
        self.inner = nn.Linear(64, 64)
        self.head = nn.Linear(64, 40)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.inner(self.table(ids) + self.places(ids % 8)))


IDS = torch.tensor([[3, 39, 0]])
