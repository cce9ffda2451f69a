"""Check, time and compare attention variants."""
