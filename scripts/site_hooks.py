"""MkDocs hooks that make pages written for a repository browser work in the built site too."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

# A link from a page to a file of the repository, outside docs/.
_OUTSIDE_LINK = re.compile(r"\]\(\.\./([\w./-]+)\)")
_TABLE_ROW = re.compile(r"(?m)^\|.*$")
_CODE_SPAN = re.compile(r"`[^`]*`")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Gives each linked file of the repository a page. The build reports links to missing ones."""
    root = Path(config.docs_dir).parent
    pages = files.documentation_pages()
    for name in sorted({it for page in pages for it in _OUTSIDE_LINK.findall(page.content_string)}):
        if (path := root / name).is_file():
            text = path.read_text("utf-8")
            if path.suffix != ".md":
                text = f"# {name}\n\n````{path.suffix[1:]}\n{text}````\n"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _page_of(name), content=text, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Points links at the pages that `on_files` added, and repairs pipes in tables' code."""
    if page.file.generated_by:
        markdown = markdown.replace("](docs/", "](")
    else:
        markdown = _OUTSIDE_LINK.sub(lambda link: f"]({_page_of(link[1])})", markdown)
    return _TABLE_ROW.sub(lambda row: _unescape_pipes(row[0]), markdown)


def _page_of(name: str) -> str:
    return f"source-{posixpath.normpath(name).replace('/', '-').removesuffix('.md')}.md"


def _unescape_pipes(row: str) -> str:
    """GitHub needs a backslash before a pipe in a table's code, and MkDocs would show it."""
    return _CODE_SPAN.sub(lambda span: span[0].replace("\\|", "|"), row)
