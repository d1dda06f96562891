"""What counts as a text: a string, or a chat as a list of messages."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from layerprobe.errors import InputError, RowError

Messages = Sequence[Mapping[str, str]]
Text = str | Messages

MAX_CHARACTERS = 2_000_000
PHRASE = "Question: Which model is this?\nAnswer:"  # a model is known by its states for this
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def content(text: Text) -> str:
    """The string that a template and character spans refer to: for a chat, its last message."""
    return text if isinstance(text, str) else text[-1]["content"]


def as_string(text: Text) -> str:
    """A text, or a chat written out, for showing and comparing."""
    return text if isinstance(text, str) else "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in text)


def listed(texts: Any) -> list[Any]:
    texts = getattr(texts, "texts", texts) if hasattr(texts, "spans") else texts
    if (
        isinstance(texts, str | dict)
        or not isinstance(texts, Iterable)
        or hasattr(texts, "columns")
        or hasattr(texts, "column_names")
    ):
        raise InputError(f"Got a {type(texts).__name__} for texts. Pass a list of them, or a table's text column.")
    return list(texts)


def as_chats(texts: Sequence[Text], chat: bool) -> list[Text]:
    """With ``chat``, or if any text is a chat, each string becomes a user's turn."""
    chat = chat or any(isinstance(text, list | tuple) for text in texts)
    return [[{"role": "user", "content": text}] if chat and isinstance(text, str) else text for text in texts]


def check_texts(texts: Sequence[Any]) -> None:
    if not len(texts):
        raise InputError("Got no texts. Pass a list with at least one.")
    if rows := [row for row, text in enumerate(texts) if isinstance(text, list | tuple | dict) and not _is_chat(text)]:
        remedy = 'Give a string, or messages such as [{"role": "user", "content": "Hi"}].'
        raise RowError("Neither a text nor a chat", rows, remedy)
    contents = [content(text) if _is_chat(text) else text for text in texts]
    if rows := [row for row, text in enumerate(contents) if not (isinstance(text, str) and text.strip())]:
        raise RowError("Empty or missing text", rows, "Fill them in, or remove those rows.")
    if rows := [row for row, text in enumerate(texts) if len(as_string(text)) > MAX_CHARACTERS]:
        raise RowError(f"More than {MAX_CHARACTERS:,} characters", rows, "Split or shorten them.")
    if rows := [row for row, text in enumerate(texts) if _HALF_A_CHARACTER.search(as_string(text))]:
        raise RowError("Half of a character, as a cut-off emoji leaves,", rows, "Remove the lone \\ud… escape.")


def _is_chat(text: Any) -> bool:
    turns = text if isinstance(text, list | tuple) else []
    return (
        bool(turns) and all(isinstance(turn, Mapping) and "role" in turn for turn in turns) and "content" in turns[-1]
    )
