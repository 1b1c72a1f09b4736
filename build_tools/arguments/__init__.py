"""How a verb declares its command line, and the options that several have in common."""
