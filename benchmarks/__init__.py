"""Comparisons with peers. Not shipped."""
