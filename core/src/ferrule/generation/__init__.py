"""Text from a causal language model, token by token. Only `chat` and `text` are public."""
