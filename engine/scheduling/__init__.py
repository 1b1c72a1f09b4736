"""Which tokens run in each step, and where their KV lives. Plain Python, with no torch in it."""
