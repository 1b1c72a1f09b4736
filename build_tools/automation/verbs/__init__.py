"""The verbs that only this repository offers, a module each. nox makes a session of each."""
