"""OpenAI's wire format: from a body to the engine's requests, and from their progress to a reply."""
