"""Tensor parallelism: several processes each hold some heads of the one model.py."""
