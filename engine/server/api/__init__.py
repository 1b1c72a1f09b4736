"""The wire protocols. Each only translates: a body to prompts and parameters, and a stream's pieces to bytes."""
