"""The KV cache beyond model.py: its description in bytes and words, and paging."""
