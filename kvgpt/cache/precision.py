"""How many bits a cache's numbers have: all of the model's own, 8 or 4."""

from dataclasses import dataclass, field

import torch

from kvgpt.cache.basis import Basis
from kvgpt.cache.four_bits import WHOLE_TOKENS, Int4Cache
from kvgpt.common.errors import UserError
from kvgpt.model import GPT, Attention, Int8Cache, KVCache, LayerCache, RingCache, keepers


@dataclass(frozen=True)
class Precision:
    bits: int = 0  # 0 is the model's own dtype
    bases: list[list[Basis]] = field(default_factory=list)  # for 4 bits, unless only sizes matter

    def new_cache(
        self,
        model: GPT,
        rows: int,
        length: int,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> KVCache:
        """What `model.new_cache` gives, in this precision."""
        if self.bits != 4:
            return model.new_cache(rows, length, int8=self.bits == 8, dtype=dtype, device=device)

        device = device or model.embed.weight.device
        shapes = model.new_cache(rows, length, int8=True, dtype=dtype, device="meta").layers
        layers = model.new_cache(rows, 0, dtype=dtype, device=device).layers  # with the states
        for place, keeper in enumerate(keepers(model)):
            if isinstance(keeper, Attention) and keeper.streams:
                require_even_widths(keeper)
                count, stored = len(keeper.streams), shapes[place].buffers
                halved = [x[..., ::2] for x in stored[:count]] + stored[count:]
                buffers = [torch.zeros(x.shape, dtype=x.dtype, device=device) for x in halved]
                wraps = buffers[0].shape[2] < length
                inner = RingCache(buffers, keeper) if wraps else LayerCache(buffers)
                whole = [
                    x.new_zeros(rows, x.shape[1], WHOLE_TOKENS.window, x.shape[3])
                    for x in layers[place].buffers
                ]
                layers[place] = self.around(place, inner, RingCache(whole, WHOLE_TOKENS))
        return KVCache(layers)

    def around(self, place: int, inner: LayerCache, whole: LayerCache | None = None) -> LayerCache:
        """That layer of a cache, from what stores its numbers."""
        if whole is not None:
            return Int4Cache(inner, whole, self.bases[place] if self.bases else [])
        return Int8Cache(inner) if self.bits == 8 else inner


def require_even_widths(attn: Attention) -> None:
    for name, stream in attn.streams.items():
        if stream.width % 2:
            raise UserError(
                f"a 4-bit cache packs numbers in pairs, and {name!r} is {stream.width} wide: "
                "use --int8-cache"
            )


WHOLE = Precision()
