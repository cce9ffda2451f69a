"""The field's names for ways of sharing KV heads."""


def head_kind(n_head: int, n_kv_head: int) -> str:
    return "MHA" if n_kv_head == n_head else "MQA" if n_kv_head == 1 else "GQA"


def kv_head_choices(n_head: int, n_kv_head: int) -> list[int]:
    """KV heads for this model as MHA, as GQA if its heads can be grouped, and as MQA."""
    between = [n for n in range(2, 9) if n_head % n == 0 and n < n_head]
    usual = [n for n in between if 4 * n <= n_head][-1:] or between[:1]
    return sorted({n_head, 1, *([n_kv_head] if 1 < n_kv_head < n_head else usual)}, reverse=True)
