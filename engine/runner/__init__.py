"""One rank: its share of the model, its KV cache, and the steps it runs."""
