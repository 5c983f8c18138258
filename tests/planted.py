"""Dictionaries and data with known answers."""

import torch

import tokmix_lens as tml


class Linear(tml.Dictionary):
    """Codes `transform(rows @ weight.T)`, decoded by `decoder`."""

    def __init__(self, weight, decoder=None, transform=lambda z: z, site=None):
        super().__init__(None, site)
        self.weight, self.transform = weight, transform
        self.decoder = torch.nn.Parameter(weight if decoder is None else decoder, requires_grad=False)

    def encode_rows(self, rows, codes=None):
        return self.transform(rows @ self.weight.T)[:, slice(None) if codes is None else codes]

    def decode_rows(self, z):
        return z @ self.decoder


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rotation(n):
    return torch.linalg.qr(noise(n, n, seed=99)).Q


def values(table):
    return table.set_index("metric").value
