"""Adds the memory instructions, the view and withheld replies to a copy of an agent's prompt."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from atmem_sdk.protocol.view import escape_view_tags

Message: TypeAlias = Mapping[str, Any]
WithheldReplies: TypeAlias = Iterable[tuple[str, str]]
"""Pairs of a reply that was not released to the agent and the feedback for it."""


def build_text_prompt(
    prompt: str, instructions: str, view: str, withheld: WithheldReplies, screen_pattern: str | None
) -> str:
    """Extend a text prompt. The view goes before the match of `screen_pattern`, or at the end."""
    prompt = escape_view_tags(prompt)
    retries = [f"You replied:\n{reply}\n\n{feedback}" for reply, feedback in withheld]
    match = re.search(screen_pattern, prompt) if screen_pattern else None
    parts = [prompt[: match.start()], view, prompt[match.start() :]] if match else [prompt, view]
    suffix = ["Reply again, in full:\n"] if retries else []
    return "\n\n".join([instructions, *(part.rstrip("\n") for part in parts), *retries, *suffix])


def build_chat_prompt(
    prompt: Sequence[Message], instructions: str, view: str, withheld: WithheldReplies
) -> list[Message]:
    """Extend a chat prompt. New messages use the last message's content type: text or parts."""
    uses_parts = not isinstance(prompt[-1].get("content"), str)

    def build_message(role: str, text: str) -> Message:
        return {"role": role, "content": [_build_text_part(text)] if uses_parts else text}

    messages = [
        escape_view_tags(dict(message)) if message.get("role") in ("user", "tool") else message
        for message in prompt
    ]
    # No system message is added, since some models do not accept one.
    has_system_message = messages[0].get("role") in ("system", "developer")
    messages[0] = _add_text(messages[0], instructions, prepend=not has_system_message)
    for reply, feedback in withheld:
        messages.append(build_message("assistant", reply or "(nothing)"))
        messages.append(build_message("user", feedback))
    if messages[-1].get("role") != "user":
        return [*messages, build_message("user", view)]
    return [*messages[:-1], _insert_view(messages[-1], view)]


def restore_memory_blocks(
    prompt: Sequence[Message], original_replies: Mapping[str, str]
) -> list[Message]:
    """Put the memory blocks back into earlier replies, so that the model keeps writing them.

    `original_replies` maps the text that the agent received to the model's full reply. Assistant
    messages with identical text are ambiguous, and are left unchanged.
    """
    texts = [
        _get_text(message).strip() if message.get("role") == "assistant" else ""
        for message in prompt
    ]
    text_counts, messages = Counter(filter(None, texts)), list(prompt)
    for index, text in enumerate(texts):
        if text_counts[text] == 1 and (reply := original_replies.get(text, text)).strip() != text:
            is_text = isinstance(prompt[index]["content"], str)
            content = reply if is_text else [_build_text_part(reply)]
            messages[index] = {**prompt[index], "content": content}
    return messages


def _get_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _add_text(message: Message, text: str, *, prepend: bool) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": f"{text}\n\n{content}" if prepend else f"{content}\n\n{text}"}
    part = _build_text_part(text)
    return {**message, "content": [part, *content] if prepend else [*content, part]}


def _insert_view(message: Message, view: str) -> Message:
    """Insert `view` after the message's leading text parts and before its first screenshot."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return _add_text(message, view, prepend=False)
    index = next((index for index, part in enumerate(content) if "text" not in part), len(content))
    return {**message, "content": [*content[:index], _build_text_part(view), *content[index:]]}


def _build_text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
