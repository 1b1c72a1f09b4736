"""The two ways to make a wheel: from declared libraries, and through a project's own backend."""
