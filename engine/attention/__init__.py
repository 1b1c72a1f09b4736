"""The paged KV cache, and the kernels that attend over it."""
