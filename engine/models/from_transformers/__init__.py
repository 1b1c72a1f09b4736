"""Any decoder that transformers has: its own modules, over the engine's attention, matrices and experts."""
