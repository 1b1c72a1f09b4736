"""Finding, downloading and checking the inputs of a build."""
