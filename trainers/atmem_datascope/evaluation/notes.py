"""Free-text notes, the baseline with which the typed memory is compared."""

import re
from importlib.resources import files

from msgspec.structs import replace

from atmem_sdk.agent import Policy, Prompt, Reply
from atmem_sdk.protocol import scan

_OPENING_TAG = re.compile(r"(?:^|(?<=>))[ \t]*<notes>", re.IGNORECASE | re.MULTILINE)
_CLOSING_TAG = re.compile("</notes>", re.IGNORECASE)


class NotesPolicy:
    """A policy wrapper that keeps notes for one episode. They replace the view and have no budget.

    Attributes:
        notes: The current notes.
        raw_reply: The last reply, including its notes block. The episode loop receives the reply
            without the block, so that notes stay out of the history as memory updates do.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self.sight = policy, policy.sight
        self._instructions = (files(__package__) / "notes.md").read_text("utf-8").strip()
        self.notes = self.raw_reply = ""

    def add_notes_to_prompt(self, prompt: Prompt) -> Prompt:
        system, view = f"{prompt.system}\n\n{self._instructions}", self.notes or "Empty."
        return replace(prompt, system=system, view=f"<notes>\n{view}\n</notes>")

    def reply(self, prompt: Prompt) -> Reply:
        reply = self._policy.reply(self.add_notes_to_prompt(prompt))
        text = self.raw_reply = reply.text
        for start, end in scan(text).get_visible_spans():
            opening = _OPENING_TAG.search(text, start, end)
            if opening and (closing := _CLOSING_TAG.search(text, opening.end(), end)):
                self.notes = text[opening.end() : closing.start()].strip()
                return replace(reply, text=text[: opening.start()] + text[closing.end() :])
        return reply
