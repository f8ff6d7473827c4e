"""GGUF files as transformers models and tokenizers."""
