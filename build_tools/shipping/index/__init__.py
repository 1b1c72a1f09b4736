"""A package index that is only files, for any web server or bucket."""
