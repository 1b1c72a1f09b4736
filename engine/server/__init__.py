"""The HTTP server. `config` needs no more than the standard library; the rest needs FastAPI and uvicorn."""
