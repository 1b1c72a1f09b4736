"""Finds the first release of a dependency, or the first commit, under which a command fails."""
