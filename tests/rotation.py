"""Norms and rotary embeddings in float64, by complex numbers, and tables to give them."""

import torch

import rapt

POSITIONS = 50


def new_rotary(device, rows, pairs, dtype=torch.float32, **options):
    """The cosines and sines are halves of one table, as in the engines. No two positions' angles are alike."""
    angles = torch.rand(POSITIONS, pairs) * 2 * torch.pi
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(device, dtype)
    return rapt.Rotary(*table.chunk(2, dim=1), torch.randint(POSITIONS, (rows,)).to(device), **options)


def rotated(x, rotary, norm=None):
    x = x.to(torch.float64, copy=True)
    if norm is not None:
        x /= (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt()
        x *= 1 if norm.weight is None else norm.weight.double()
    if rotary is not None:
        pairs = torch.arange(rotary.cos.shape[1])
        real, imaginary = (2 * pairs, 2 * pairs + 1) if rotary.interleaved else (pairs, pairs + len(pairs))
        real, imaginary = real + rotary.first_channel, imaginary + rotary.first_channel
        turns = torch.complex(rotary.cos.double(), rotary.sin.double())[rotary.positions, None]
        turned = torch.complex(x[..., real], x[..., imaginary]) * turns
        x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
