"""Finds the pages of the manual and parses their fenced code blocks."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": ROOT / "README.md"} | {
    str(path.relative_to(ROOT / "docs")): path for path in sorted(ROOT.glob("docs/**/*.md"))
}
FENCED_BLOCK = re.compile(r'^ *```(\w*)(?: title="(.*)")?\n((?:.*\n)*?) *```$', re.MULTILINE)


@dataclass(frozen=True)
class CodeBlock:
    location: str
    language: str
    title: str
    text: str

    @property
    def is_install(self):
        return self.title.startswith("Install")

    @property
    def is_executed(self):
        return not (self.is_install or self.title.endswith("(not run in the tests)"))

    @property
    def file_name(self):
        """The title if it is a file name under which to save the block, or else `None`."""
        return self.title if re.fullmatch(r"[\w-]+\.\w+", self.title) else None


def parse_blocks(page):
    """Yield the code blocks of `page`, which is a key of `PAGES`."""
    text = PAGES[page].read_text()
    matches = list(FENCED_BLOCK.finditer(text))
    assert 2 * len(matches) == len(re.findall(r"^[ >]*(```|~~~)", text, re.MULTILINE)), page
    for match in matches:
        line_number = text.count("\n", 0, match.start()) + 1
        body = re.sub(r" \\\n +", " ", textwrap.dedent(match[3]))
        yield CodeBlock(f"{page}:{line_number}", match[1], match[2] or "", body)
