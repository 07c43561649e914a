"""Chat messages and template arguments as the plain data that a template is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

# It has a "role". A dataclass or a pydantic model with such fields also serves.
Message: TypeAlias = Mapping[str, object]
PlainMessage: TypeAlias = dict[str, object]

# The names that templates and APIs have for a message's reasoning, in order of precedence.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MAX_DEPTH = 64  # of lists and dicts within each other

_MEDIA_PARTS = ("audio", "file", "image", "image_url", "input_audio", "video", "video_url")


def _fields(value: object) -> Mapping[object, object] | None:
    """The fields of a mapping, a dataclass or a pydantic model."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    model_dump = getattr(value, "model_dump", None)
    return dict(model_dump()) if callable(model_dump) else None


def is_message(value: object) -> bool:
    return type(value) is not int and _fields(value) is not None  # Token ids are answered quickly.


def plain_data(name: str, value: object, depth: int = 0) -> object:
    """A copy made of JSON's types and tuples, so that a template reaches no object's methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels; flatten it")
    if isinstance(value, str):
        return str.__str__(value)  # An enum's own str() gives its name.
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, np.generic):
        return plain_data(name, value.item(), depth + 1)
    if isinstance(value, list | tuple):
        items = [plain_data(name, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    fields = _fields(value)
    if fields is None:
        return f"<{type(value).__name__}>"
    return {
        plain_data(name, key, depth + 1): plain_data(name, item, depth + 1)
        for key, item in fields.items()
    }


def plain_messages(name: str, messages: Sequence[object]) -> list[PlainMessage]:
    return [_plain_message(f"{name}[{index}]", message) for index, message in enumerate(messages)]


def _plain_message(name: str, message: object) -> PlainMessage:
    fields = plain_data(name, message)
    if not isinstance(fields, dict) or not isinstance(fields.get("role"), str):
        raise TypeError(f"{name} must be a dict with a 'role' and its 'content'")
    if not any(key in fields for key in ("content", "tool_calls", *REASONING_FIELDS)):
        raise ValueError(f"{name} has no 'content'; add the message's text")
    content = fields.get("content")
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, dict) and part.get("type") in _MEDIA_PARTS:
            raise ValueError(
                f"{name} has a part of the type {part['type']!r}, but xpu's models read only "
                "text; leave it out"
            )

    # Templates test whether a key is there, and would print a null as "None".
    plain = {key: value for key, value in fields.items() if value is not None}
    for field in REASONING_FIELDS:
        if field in plain:
            return {"thinking": plain[field], **plain, "reasoning_content": plain[field]}
    return plain


def text_of_parts(content: object) -> str | None:
    """The joined text of a list such as `[{"type": "text", "text": "Hi"}]`, else None."""
    if not isinstance(content, list | tuple):
        return None
    texts = []
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text":
            return None
        if not isinstance(part.get("text"), str):
            return None
        texts.append(part["text"])
    return "".join(texts)
