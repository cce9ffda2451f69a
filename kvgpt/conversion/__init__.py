"""Turn a trained model into one with fewer KV heads."""
