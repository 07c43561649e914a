"""A JSON schema as plain data, and the faults in one that llguidance would let pass."""

import json
from collections.abc import Mapping
from typing import TypeAlias

from xpu.text import arguments
from xpu.text.messages import MAX_DEPTH
from xpu.text.schema_expansion import check_expansion

Schema: TypeAlias = dict[str, object]

MAX_SCHEMA_LENGTH = 1 << 17  # in characters of JSON
MAX_PROPERTIES = 1000  # of one object. The time to compile them grows with their square.
# llguidance follows references on the thread's stack, and a long chain would overflow it. A chain
# has each reference once, so the limit is on the sum of the depths of the different references.
MAX_REFERENCE_DEPTHS = 768

_MAX_EXACT_INTEGER = 2**53 - 1  # llguidance reads every number as a float64.
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")


def plain_schema(name: str, schema: object) -> Schema:
    """A copy of a dict, or parsed JSON text. Keys keep their order."""
    if not isinstance(schema, str | Mapping):
        raise TypeError(
            f"{name} must be a dict or JSON text, not {type(schema).__name__}; for a pydantic "
            "model, pass its model_json_schema()"
        )
    if isinstance(schema, str):
        _check_length(name, len(schema))
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            raise ValueError(f"{name} is no JSON ({error}); correct it") from None
        if not isinstance(schema, dict):
            raise ValueError(f"{name} must be a JSON object, not {type(schema).__name__}")

    _check_size(name, schema, depth=0, length=0)
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is no JSON ({error}); correct it") from None
    _check_length(name, len(text))
    plain: Schema = json.loads(arguments.text(name, text))
    return plain


def _check_size(name: str, value: object, depth: int, length: int) -> int:
    """Add a lower bound of the value's length as JSON to `length`. It stops at a limit."""
    if depth > MAX_DEPTH:
        raise _too_deep(name)
    length += len(value) + 1 if isinstance(value, str) else 1
    _check_length(name, length)
    if isinstance(value, Mapping):
        for key, item in value.items():
            length = _check_size(name, item, depth + 1, length + len(str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            length = _check_size(name, item, depth + 1, length)
    return length


def _check_length(name: str, length: int) -> None:
    if length > MAX_SCHEMA_LENGTH:
        raise ValueError(
            f"{name} has over {MAX_SCHEMA_LENGTH} characters of JSON, which is the limit; "
            "shorten it"
        )


def _too_deep(name: str) -> ValueError:
    return ValueError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels; flatten it")


def enforceable_schema(name: str, schema: Schema) -> Schema:
    """A schema that allows no more than this one, and that llguidance enforces or refuses."""
    rewriter = _Rewriter(name)
    rewritten = rewriter.rewrite(schema, depth=1)
    check_expansion(name, rewritten, list(rewriter.reference_depths))
    return rewritten


class _Rewriter:
    def __init__(self, name: str) -> None:
        self._name = name
        self.reference_depths: dict[str, int] = {}
        self._has_inner_id = False

    def rewrite(self, schema: Schema, depth: int) -> Schema:
        self._check_keywords(schema)
        self._check_reference(schema.get("$ref"), depth)
        self._has_inner_id |= depth > 1 and isinstance(schema.get("$id"), str)
        if self._has_inner_id and self.reference_depths:
            raise self._refusal("$id", "below the top changes where a $ref points; leave it out")
        rewritten: Schema = {}
        for keyword, value in schema.items():
            if keyword == "$schema":
                continue  # Under an older draft, llguidance ignores the keywords of newer ones.
            if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
                value = {key: self._rewrite_nested(item, depth) for key, item in value.items()}
            elif keyword not in _DATA_KEYWORDS:
                value = self._rewrite_nested(_tightened(keyword, value), depth)
            if keyword in ("const", "enum", "multipleOf", *_LOWER_BOUNDS, *_UPPER_BOUNDS):
                self._check_integers(keyword, value)
            rewritten[keyword] = value
        return rewritten

    def _rewrite_nested(self, value: object, depth: int) -> object:
        """A reference may point under any keyword, so each dict is taken for a schema."""
        if isinstance(value, list):
            return [self._rewrite_nested(item, depth) for item in value]
        return self.rewrite(value, depth + 1) if isinstance(value, dict) else value

    def _check_keywords(self, schema: Schema) -> None:
        if "x-guidance" in schema:
            raise self._refusal("x-guidance", "sets llguidance's own options; leave it out")

        has_old_tuple = "additionalItems" in schema or isinstance(schema.get("items"), list)
        if "prefixItems" in schema and has_old_tuple:
            raise self._refusal(
                "prefixItems", "is mixed with additionalItems or a list in items; use one form"
            )

        for keyword in ("properties", "patternProperties", "required"):
            names = schema.get(keyword)
            if isinstance(names, dict | list) and len(names) > MAX_PROPERTIES:
                raise self._refusal(
                    keyword, f"has more than the limit of {MAX_PROPERTIES} names; use fewer"
                )

        min_properties, required = schema.get("minProperties"), schema.get("required")
        num_required = len(set(map(str, required))) if isinstance(required, list) else 0
        if isinstance(min_properties, int) and min_properties > num_required + 1:
            raise self._refusal(
                "minProperties", "could be met by repeating a key; name the keys in required"
            )

    def _check_reference(self, reference: object, depth: int) -> None:
        if not isinstance(reference, str):
            return
        if reference != "#" and not reference.startswith("#/"):
            raise self._refusal(
                "$ref", f"{reference[:100]!r} is no path in it; copy the target into $defs"
            )
        depths = self.reference_depths
        depths[reference] = max(depth, depths.get(reference, 0))
        if sum(depths.values()) > MAX_REFERENCE_DEPTHS:
            raise self._refusal(
                "$ref",
                f"keywords have depths that add up to over {MAX_REFERENCE_DEPTHS}, which is the "
                "limit; use fewer",
            )

    def _check_integers(self, keyword: str, value: object) -> None:
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                self._check_integers(keyword, item)
        elif isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
            raise self._refusal(keyword, "has an integer of 2^53 or more; make it a string")

    def _refusal(self, keyword: str, reason: str) -> ValueError:
        return ValueError(f"{self._name} cannot be enforced: its {keyword} {reason}")


def _tightened(keyword: str, value: object) -> object:
    """A bound such as int64's moves inwards, to an integer that a float64 holds exactly."""
    if isinstance(value, int) and keyword in _UPPER_BOUNDS:
        return min(value, _MAX_EXACT_INTEGER)
    if isinstance(value, int) and keyword in _LOWER_BOUNDS:
        return max(value, -_MAX_EXACT_INTEGER)
    return value
