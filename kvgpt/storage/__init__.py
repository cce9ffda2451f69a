"""Models on disk and on the Hub: our checkpoints, and Hugging Face's folders."""
