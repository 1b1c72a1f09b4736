"""What every layer shares: the types of requests and results, the checks of options, and the log."""
