"""The field's names for ways of sharing KV heads."""


def head_kind(n_head: int, n_kv_head: int) -> str:
    return "MHA" if n_kv_head == n_head else "MQA" if n_kv_head == 1 else "GQA"
