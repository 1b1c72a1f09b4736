"""Where the ranks run: in this process when there is one, and otherwise in a process each."""
