"""What is done with a wheel and its record: provenance, the index, reproduction and bisection."""
