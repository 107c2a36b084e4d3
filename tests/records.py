"""Packed caches, byte by byte as their users' documents lay them out. Nothing here comes from Rapt."""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


class Format(NamedTuple):
    dim: int
    codes: int
    group: int
    has_exponents: bool
    size: int


FORMATS = {
    "v32": Format(576, 512, 128, False, 656),
    "v32_no_rope": Format(512, 512, 128, False, 528),
    "v4": Format(512, 448, 64, True, 584),
    "v41": Format(512, 512, 32, True, 528),
    "v41_scales_last": Format(512, 512, 32, True, 528),
}


class Records(NamedTuple):
    """Of all slots."""

    codes: Tensor
    scales: Tensor  # float32
    wide: Tensor

    @classmethod
    def drawn(cls, name: str, slots: int, random: torch.Generator) -> "Records":
        """With scales that differ widely, and are no powers of two where the format has others."""
        form = FORMATS[name]
        scales = torch.randint(-7, -2, (slots, form.codes // form.group), generator=random).float().exp2()
        if not form.has_exponents:
            scales *= 0.5 + torch.rand(scales.shape, generator=random)
        codes = (16 * torch.randn(slots, form.codes, generator=random)).to(E4M3)
        return cls(codes, scales, torch.randn(slots, form.dim - form.codes, generator=random).bfloat16())

    @classmethod
    def quantised(cls, name: str, k: Tensor) -> "Records":
        form = FORMATS[name]
        groups = k[:, : form.codes].double().unflatten(1, (-1, form.group))
        scales = (groups.abs().amax(dim=2) / 448).clamp(min=1e-4).log2().ceil().exp2()
        return cls(
            (groups / scales[..., None]).flatten(1).float().to(E4M3), scales.float(), k[:, form.codes :].bfloat16()
        )

    def values(self) -> Tensor:
        scales = self.scales.double().repeat_interleave(self.codes.shape[1] // self.scales.shape[1], dim=1)
        return torch.cat([(self.codes.double() * scales).bfloat16().double(), self.wide.double()], dim=1)

    def laid_out(self, name: str, page_size: int, is_poisoned: Tensor | None = None, padding: int = 0) -> Tensor:
        """[pages, slots, 1, bytes], with pages that are a multiple of 16 bytes apart. Spare bytes have all bits set."""
        form, slots = FORMATS[name], len(self.codes)
        codes, wide = (part.contiguous().view(torch.uint8).clone() for part in (self.codes, self.wide))
        wide = wide.view(slots, 2 * self.wide.shape[1])
        scales = (
            (self.scales.log2().round() + 127).byte() if form.has_exponents else self.scales.view(torch.uint8).clone()
        )
        if is_poisoned is not None:
            codes[is_poisoned] = wide[is_poisoned] = scales[is_poisoned] = 255

        def by_page(*parts):
            return torch.cat(parts, dim=1).view(slots // page_size, -1)

        if name == "v4":
            pages = torch.cat([by_page(codes, wide), by_page(scales, torch.full((slots, 1), 255).byte())], dim=1)
        elif name == "v41_scales_last":
            pages = torch.cat([by_page(codes), by_page(scales)], dim=1)
        else:
            pages = by_page(codes, scales, wide)
        room = torch.nn.functional.pad(pages, (0, -pages.shape[1] % 16 + padding), value=255)
        return room[:, : page_size * form.size].unflatten(1, (page_size, 1, form.size))
