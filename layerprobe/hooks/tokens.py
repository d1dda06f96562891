"""From texts to token ids, and to the characters that each token stands for."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from layerprobe.errors import InputError, first_line
from layerprobe.hooks.model import Model
from layerprobe.texts import Messages, Text, check_texts, content

Span = tuple[int, int]
Ids = Int[np.ndarray, " token"]
Offsets = Int[np.ndarray, "token 2"]  # characters of the text; none for a template's tokens

# Some chat templates print today's date, which would change every number from one day to the next.
CHAT_DATE = datetime(2025, 1, 1)
_AT_ONCE: dict[str, Any] = {"enable_thinking": False}  # a reasoning model would open its thoughts, and not answer
_MARK = "\ue000"  # from the private use area, so in no template
_BLOCK = 1024  # texts tokenised at a time: the tokenizer's records are far larger than the ids


def templated(
    model: Model, texts: Sequence[Text], template: str | None, chat: bool, by_character: bool, **variables: Any
) -> Iterator[tuple[Ids, Offsets, Any]]:
    """As :func:`encoded`, for texts within a template and perhaps a chat. Offsets count from the text's start."""
    before, after = split_template(template)
    chat = chat or any(not isinstance(text, str) for text in texts)
    prompts = [_prompt(model.tokenizer, text, before + content(text) + after, chat, **variables) for text in texts]
    found = encoded(model, prompts, chat, by_character)
    for text, prompt, (ids, offsets, added) in zip(texts, prompts, found, strict=True):
        if by_character:
            first, last = _within_prompt(model.tokenizer, text, prompt, before, after, chat, **variables)
            offsets = offsets.clip(first, last) - first
        yield ids, offsets, added


def text_offsets(
    model: Model, texts: Sequence[Text], template: str | None = None, chat: bool = False, **variables: Any
) -> list[Offsets]:
    return [offsets for _, offsets, _ in templated(model, texts, template, chat, True, **variables)]


def render_chat(tokenizer: Any, messages: Messages, **variables: Any) -> str:
    """The chat as the model sees it: ready for the assistant's turn, unless that has been taken."""
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Leave out chat, or use an instruction-tuned model.")
    try:
        return tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tokenize=False,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            strftime_now=CHAT_DATE.strftime,
            **variables,
        )
    except Exception as error:  # templates raise what they like
        raise InputError(f"The chat template refused the messages ({first_line(error)}).") from error


def rendered_prompts(model: Model, prompts: Sequence[Text]) -> tuple[list[str], bool]:
    """Prompts to be answered at once, as strings, and whether they were chats."""
    check_texts(prompts)
    texts = [p if isinstance(p, str) else render_chat(model.tokenizer, p, **_AT_ONCE) for p in prompts]
    return texts, not isinstance(prompts[0], str)


def encode_prompts(model: Model, prompts: Sequence[Text]) -> tuple[list[Ids], Callable[[], list[Offsets]]]:
    """The ids of prompts to be answered at once, and a way to get their offsets."""
    ids = list(open_ended(model, *rendered_prompts(model, prompts)))
    return ids, lambda: text_offsets(model, prompts, **_AT_ONCE)


def open_ended(model: Model, texts: list[str], chat: bool) -> Iterator[Ids]:
    """Each text's ids, without any end token that the tokenizer adds."""
    return (ids[: len(np.trim_zeros(np.logical_not(added), "b"))] for ids, _, added in encoded(model, texts, chat))


def start_token(model: Model) -> int | None:
    """A model without one has seen its end token between documents."""
    known = model.tokenizer.bos_token_id, getattr(model.config, "bos_token_id", None), model.tokenizer.eos_token_id
    return next((token for token in known if token is not None), None)


def started(model: Model, texts: Sequence[str]) -> Iterator[Ids]:
    """Each text's ids after one start token, whether or not the tokenizer adds it."""
    check_texts(texts)
    start = np.array([] if (token := start_token(model)) is None else [token], dtype=np.int32)
    return (np.concatenate([start, ids]) for ids, _, _ in encoded(model, list(texts), chat=True))


def takes_system_message(tokenizer: Any) -> bool:
    """Some templates refuse one, and some drop it."""
    try:
        return "Be brief" in render_chat(
            tokenizer, [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "?"}]
        )
    except InputError:
        return False


def covered(offsets: Offsets, spans: Sequence[Span]) -> Bool[np.ndarray, "span token"]:
    starts, stops = np.reshape(spans, (-1, 2)).T[..., None]
    return np.maximum(offsets[:, 0], starts) < np.minimum(offsets[:, 1], stops)


def split_template(template: str | None) -> list[str]:
    parts = ("{text}" if template is None else template).split("{text}")
    if len(parts) != 2:
        raise InputError(f"The template {template!r} must hold {{text}} once, as in 'True or false? {{text}}'.")
    return parts


def _prompt(tokenizer: Any, text: Text, message: str, chat: bool, **variables: Any) -> str:
    if not chat:
        return message
    *earlier, last = [{"role": "user"}] if isinstance(text, str) else text
    return render_chat(tokenizer, [*earlier, {**last, "content": message}], **variables)


def encoded(model: Model, prompts: list[str], chat: bool, by_character: bool = False) -> Iterator[tuple[Ids, Any, Any]]:
    """Each prompt's ids, their character offsets if asked for, and which of them the tokenizer added."""
    tokenizer, embeddings = model.tokenizer, model.config.vocab_size
    if by_character and not tokenizer.is_fast:
        raise InputError("Character spans, and truncation within a template, need a fast tokenizer. Load one.")
    for first in range(0, len(prompts), _BLOCK):
        distinct = list(dict.fromkeys(prompts[first : first + _BLOCK]))  # a text recurs for each of its words
        block = tokenizer(
            distinct,
            add_special_tokens=not chat,  # a chat template has added its own
            return_offsets_mapping=by_character,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        found = {}
        for row, ids in enumerate(block["input_ids"]):
            offsets = np.array(block["offset_mapping"][row], dtype=np.int32).reshape(-1, 2) if by_character else None
            if max(ids, default=0) >= embeddings:
                raise InputError(
                    f"The tokenizer gives the id {max(ids)}, and {model.name} has {embeddings} embeddings. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )
            found[distinct[row]] = np.array(ids, dtype=np.int32), offsets, block["special_tokens_mask"][row]
        yield from map(found.__getitem__, prompts[first : first + _BLOCK])


def _within_prompt(
    tokenizer: Any, text: Text, prompt: str, before: str, after: str, chat: bool, **variables: Any
) -> tuple[int, int]:
    """The characters of the prompt that are the text itself."""
    message = before + content(text) + after
    # The header may hold the same letters as a short text, and templates may trim the message.
    header = _prompt(tokenizer, text, _MARK, chat, **variables).rfind(_MARK)
    if (found := prompt.find(message.strip(), header)) < 0:
        return 0, 0
    first = found - (len(message) - len(message.lstrip())) + len(before)
    return first, first + len(content(text))
