"""The readme as a package index shows it, where a relative link leads nowhere."""

import posixpath
import re
from collections.abc import Mapping

# Code comes first, so that what looks like a link inside it stays as it is. So do f[i](x) and a footnote.
_CODE_OR_LINK = re.compile(
    r"(?P<code>^ *(?P<fence>```+|~~~+).*?^ *(?P=fence)|`[^`\n]*`)"
    r"|(?P<image>!?)(?<![A-Za-z0-9\]])\[(?P<text>(?:[^\[\]]|\[[^\[\]]*\])*)\]"
    r"\((?P<target>[^\s()]+)(?P<title> \"[^\"\n]*\")?\)"
    r"|^(?P<label>\[(?!\^)[^\[\]\n]+\]: +)(?P<definition>\S+)",
    re.DOTALL | re.MULTILINE,
)
_NOT_RELATIVE = re.compile(r"[A-Za-z][\w+.-]*:|//|#")


def for_an_index(markdown: str, path: str, urls: Mapping[str, str], commit: str | None) -> str:
    """Point each relative link into the repository at `commit`. Where `urls` name none, give its path as text."""
    repository = next((url for label, url in urls.items() if label.lower() in ("source", "repository")), None)

    def rewrite(match: re.Match[str]) -> str:
        if match["code"]:
            return match[0]
        text, target = _CODE_OR_LINK.sub(rewrite, match["text"] or ""), match["target"] or match["definition"]
        if not _NOT_RELATIVE.match(target):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), target)).lstrip("/")
            if not repository:
                return "" if match["label"] else f"`{target}`" if text == target else f"{text} (`{target}`)"
            view = "raw" if match["image"] else "blob"
            target = f"{repository.rstrip('/').removesuffix('.git')}/{view}/{commit or 'HEAD'}/{target}"
        return (
            match["label"] + target if match["label"] else f"{match['image']}[{text}]({target}{match['title'] or ''})"
        )

    return _CODE_OR_LINK.sub(rewrite, markdown)
