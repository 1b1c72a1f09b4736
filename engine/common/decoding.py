"""Users' text, as the engine reads it."""


def as_text(content: bytes | str) -> str:
    """UTF-8, with or without a byte order mark. A string may be a file's content that was read with the mark."""
    return content.removeprefix("\ufeff") if isinstance(content, str) else content.decode("utf-8-sig")
