"""Finding and reading the files of a model or an adapter. It knows no architecture."""
