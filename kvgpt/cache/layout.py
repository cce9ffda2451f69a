"""What a model caches, layer by layer. Every count of bytes, formula and name comes from this."""

from collections import Counter
from dataclasses import dataclass, field, replace

from kvgpt.common.errors import UserError
from kvgpt.common.units import counted

STATE_BYTES = 2 * 4  # for each number of a State, which is kept twice and in fp32
FIRST_WHOLE, LATEST_WHOLE = 4, 32  # the tokens that a 4-bit cache also keeps unrounded


def head_kind(n_head: int, n_kv_head: int) -> str:
    return "MHA" if n_kv_head == n_head else "MQA" if n_kv_head == 1 else "GQA"


def kv_head_choices(n_head: int, n_kv_head: int) -> list[int]:
    """KV heads for this model as MHA, as GQA if its heads can be grouped, and as MQA."""
    between = [n for n in range(2, 9) if n_head % n == 0 and n < n_head]
    usual = [n for n in between if 4 * n <= n_head][-1:] or between[:1]
    return sorted({n_head, 1, *([n_kv_head] if 1 < n_kv_head < n_head else usual)}, reverse=True)


@dataclass(frozen=True)
class Layer:
    q_heads: int
    streams: tuple[tuple[int, int], ...]  # (heads, width) of each thing stored per token
    window: int = 0
    latent: bool = False
    names: tuple[str, ...] = ()  # of the streams, where they are known

    @property
    def kv_heads(self) -> int:
        return max(heads for heads, _ in self.streams)

    def token_bytes(self, number: float, scale: int = 0) -> int:
        """`number` bytes for each number, and `scale` more for each vector."""
        return sum(heads * (int(width * number) + scale) for heads, width in self.streams)

    def held(self, tokens: int) -> int:
        return min(tokens, self.window or tokens)

    def operations(self) -> int:
        """Per cached token per step: each query head multiplies and adds a key and a value."""
        return 2 * self.q_heads * sum(width for _, width in self.streams) * (1 + self.latent)

    def on_one_of(self, gpus: int) -> "Layer":
        """Tensor parallelism deals out whole heads, and copies them when there are too few."""
        if self.q_heads % gpus or any(h % gpus and gpus % h for h, _ in self.streams):
            raise UserError(
                f"{self.q_heads} query heads and {self.kv_heads} KV heads cannot be split over "
                f"{gpus} GPUs: --tp must divide the query heads, and divide or be a multiple of "
                "the KV heads"
            )
        streams = tuple((max(1, heads // gpus), width) for heads, width in self.streams)
        return replace(self, q_heads=self.q_heads // gpus, streams=streams)


@dataclass(frozen=True)
class Layout:
    layers: list[Layer]  # only those that cache
    n_layer: int
    sources: list[str] = field(default_factory=list)  # such as "8 KV heads: num_key_value_heads"
    notes: list[str] = field(default_factory=list)
    hybrid: bool = False
    context: int | None = None
    parameters: int | None = None
    weight_bytes: int | None = None
    weights_estimated: bool = True
    variant: str = ""  # the name of any attention class but model.py's two
    endless: bool = False  # a text may outgrow the context, and need not start again
    states: list[tuple[str, int]] = field(default_factory=list)  # each one's name and numbers

    @classmethod
    def of_run(
        cls, layers: list[Layer], states: list[tuple[str, int]], n_layer: int, attention: str
    ) -> "Layout":
        """For one of our own models, whose config names its `attention` class."""
        variant = "" if attention in ("grouped", "latent") else attention
        caching = [layer for layer in layers if layer.streams]
        return cls(caching, n_layer, variant=variant, states=states)

    def description(self) -> str:
        """Such as "GQA (8 query heads, 2 KV), window of 32 in 3 of 4 layers"."""
        if self.variant or not self.layers:
            text = self.variant or self.kind
        elif (first := self.layers[0]).latent:
            text = f"{self.kind} (latent)"
        else:
            text = f"{self.kind} ({first.q_heads} query heads, {first.kv_heads} KV)"
        if windows := [layer.window for layer in self.layers if layer.window]:
            kept = counted(max(windows), "slot") if self.variant else f"window of {max(windows)}"
            text += f", {kept} in {len(windows)} of {self.n_layer} layers"
        if len(self.layers) < self.n_layer:
            text += f", no keys or values in {self.n_layer - len(self.layers)} of {self.n_layer}"
        return text

    @property
    def kind(self) -> str:
        if not self.layers:
            return "none"
        first = self.layers[0]
        heads = "MLA" if first.latent else head_kind(first.q_heads, first.kv_heads)
        return "hybrid" if self.hybrid else heads

    @property
    def state_bytes(self) -> int:
        return STATE_BYTES * sum(numbers for _, numbers in self.states)

    def fixed_bytes(self, number: float, scale: int = 0) -> int:
        """What each chat takes before its first token. Whole tokens have the scales' dtype."""
        whole = FIRST_WHOLE + LATEST_WHOLE if number < 1 else 0
        return self.state_bytes + whole * self.token_bytes(scale)

    def token_bytes(self, number: float, scale: int = 0) -> int:
        """What a token adds, until the windows are full."""
        return sum(layer.token_bytes(number, scale) for layer in self.layers)

    def endless_bytes(self, number: float, scale: int = 0) -> int:
        """What a token still adds after that."""
        return sum(layer.token_bytes(number, scale) for layer in self.layers if not layer.window)

    def sequence_bytes(self, tokens: int, number: float, scale: int = 0) -> int:
        held = sum(layer.token_bytes(number, scale) * layer.held(tokens) for layer in self.layers)
        return held + self.fixed_bytes(number, scale)

    def growth(self, number: float, scale: int = 0) -> dict[str, int]:
        """For a report: a chat takes `fixed`, up to `windows`, and `growing` for every token."""
        windows = (layer.token_bytes(number, scale) * layer.window for layer in self.layers)
        return {
            "growing": self.endless_bytes(number, scale),
            "windows": sum(windows),
            "fixed": self.fixed_bytes(number, scale),
        }

    def longest(self, budget: int, number: float, scale: int = 0) -> int | None:
        """The most tokens that one sequence can have in `budget` bytes. None: any number."""
        low, high = 0, 2**62
        if self.sequence_bytes(high, number, scale) <= budget:
            return None
        while high - low > 1:
            middle = (low + high) // 2
            fits = self.sequence_bytes(middle, number, scale) <= budget
            low, high = (middle, high) if fits else (low, middle)
        return low

    def with_kv_heads(self, kv_heads: int) -> "Layout":
        layers = [
            replace(x, streams=tuple((kv_heads, w) for _, w in x.streams)) for x in self.layers
        ]
        return replace(self, layers=layers)

    def formula(self, number: float, scale: int = 0) -> str:
        """Such as "2 (keys, values) x 4 layers x 2 KV heads x 32 wide x 4 bytes"."""
        terms = []
        for layer, count in Counter(self.layers).items():
            for (heads, width), copies in Counter(layer.streams).items():
                named = zip(layer.names, layer.streams, strict=False)
                names = ", ".join(name for name, shape in named if shape == (heads, width))
                streams = f"{copies} ({names})" if names else copies
                kept = f" (at most {layer.window:,} tokens)" if layer.window else ""
                what = "latent" if layer.latent else "KV heads"
                vector = f"{width} wide x {number} bytes"
                if scale:
                    vector = f"({width} wide x {number} byte + {scale} for the scale)"
                terms.append(f"{streams} x {count} layers{kept} x {heads} {what} x {vector}")
        return " + ".join(terms) or "no layer has a KV cache"

    def fixed_formula(self, number: float, scale: int = 0) -> str:
        """Such as "(3 x 512 (memory)) numbers x 2 slots x 4 bytes = 12,288 bytes", or nothing."""
        terms = []
        if self.states:
            counts = Counter(self.states).items()
            each = (f"{count} x {numbers:,} ({name})" for (name, numbers), count in counts)
            terms.append(f"({' + '.join(each)}) numbers x 2 slots x 4 bytes")
        if number < 1 and self.layers:
            terms.append(f"{FIRST_WHOLE + LATEST_WHOLE} whole tokens x {self.token_bytes(scale):,}")
        return f"{' + '.join(terms)} = {self.fixed_bytes(number, scale):,} bytes" if terms else ""


def growth_in_words(growth: dict[str, int]) -> str:
    """What `Layout.growth` gives, in a line."""
    parts = [f"{growth['growing']:,} bytes for every token"] if growth["growing"] else []
    if growth["windows"]:
        parts.append(f"up to {growth['windows']:,} bytes in windows")
    if growth["fixed"]:
        parts.append(f"{growth['fixed']:,} bytes fixed")
    return " + ".join(parts) or "nothing"


def growth_rows(growth: dict[str, int] | None) -> list[tuple[str, str]]:
    """For a report, where there is more to say than its bytes for each token."""
    if not growth or not (growth["windows"] or growth["fixed"]):
        return []
    return [("a chat keeps", growth_in_words(growth))]
