"""Text from a causal language model, token by token. This serves `ferrule generate`, and is internal."""
