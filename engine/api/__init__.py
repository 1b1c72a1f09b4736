"""`LLM` and `AsyncLLM`, for Python programs."""
