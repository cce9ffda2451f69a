"""Cut a cache down to the tokens that matter, a different set for each head."""
