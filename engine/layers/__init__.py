"""The parts that models are made of. Each loads its own share of its weights."""
