"""The text side of a request: templates, tokenizers, grammars and reply parsers."""
