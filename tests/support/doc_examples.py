"""The examples in README.md and docs/: code blocks, and whole commands in the text or a table."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

from support.paths import REPOSITORY_ROOT

DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
_COMMAND_PATTERN = re.compile(r"(scripts/)?tasktap [a-z-]")
_BARE_COMMAND_PATTERN = re.compile(r"(scripts/)?tasktap( team| endpoint)? [a-z][a-z-]*")
_PLACEHOLDER_PATTERN = re.compile(r"\b[A-Z]+\b")
_PYTHON_CALL_PATTERN = re.compile(r"tasktap\.[\w.]+\(.*\d.*\)")


class DocExample(NamedTuple):
    page: str
    line: int
    language: str  # "inline" for a code span, and empty for a block with no info string.
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}: {self.text.splitlines()[0]}"

    def has_marker(self, marker):
        """Return whether `marker` occurs in the text, prefixed with "```LANGUAGE" and a newline."""
        return marker in f"```{self.language}\n{self.text}"

    @property
    def is_mention(self):
        """Whether this is a command's name or usage pattern, and not a runnable command line."""
        if self.language != "inline" or not _COMMAND_PATTERN.match(self.text):
            return False
        return bool(_BARE_COMMAND_PATTERN.fullmatch(self.text) or _PLACEHOLDER_PATTERN.search(self.text))


def parse_examples(page, text) -> Iterator[DocExample]:
    line = 0
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        line = token.map[0] + 1 if token.map else line
        if token.type in ("fence", "code_block"):
            yield DocExample(page, line, token.info, token.content)
        for child in token.children or ():
            if child.type == "code_inline" and (
                _COMMAND_PATTERN.match(child.content) or _PYTHON_CALL_PATTERN.match(child.content)
            ):
                yield DocExample(page, line, "inline", child.content)


@functools.cache
def load_examples():
    return [example for page in DOC_PAGES for example in parse_examples(page.name, page.read_text())]


def find_examples(page, marker):
    return [
        example
        for example in load_examples()
        if example.page == page and example.has_marker(marker) and not example.is_mention
    ]


def get_example(page, marker):
    examples = find_examples(page, marker)
    assert len({example.text for example in examples}) == 1, (
        f"{marker!r} must select one example of {page}: {examples}"
    )
    return examples[0]
