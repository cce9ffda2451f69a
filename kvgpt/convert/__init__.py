"""Give a trained model fewer KV heads."""
