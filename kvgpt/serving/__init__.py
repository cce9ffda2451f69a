"""Many requests in one pool of memory: a paged cache with continuous batching."""
