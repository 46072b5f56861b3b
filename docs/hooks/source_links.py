"""A MkDocs hook that gives each source file that the manual links to a page of its own.

So a link such as ../examples/own_idea.py works in the repository and in the built site alike.
"""

import re
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_LINK = re.compile(r"\]\(\.\./([\w/]+\.py)\)")


def on_files(files: Any, config: Any) -> None:
    from mkdocs.structure.files import File

    pages = "".join(page.content_string for page in files.documentation_pages())
    for path in set(_LINK.findall(pages)):
        content = f"# {path}\n\n````python\n{(_ROOT / path).read_text('utf-8')}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _LINK.sub(r"](source/\1.md)", markdown)
