"""Size any model's cache from its config alone. Nothing here imports torch."""
