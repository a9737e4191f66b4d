"""Checks that what the user gave is a valid JSON Schema of a reasonable size."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from referencing import Registry

from specjax.errors import OptionError

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_CHARACTERS = 100_000
"""The longest schema, as JSON text. It bounds the work that no time limit covers."""


def as_text(schema: object) -> str:
    """Returns the JSON text of a schema, given as a dict or as a Pydantic model."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, Mapping):
        raise OptionError(f"json_schema must be a dict or a Pydantic model, not {schema!r:.80}.")
    try:
        (text := json.dumps(dict(schema), allow_nan=False, ensure_ascii=False)).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"The schema is not JSON, or is nested too deep: {error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise OptionError(f"The schema is too large: the limit is {MAX_CHARACTERS:,} characters.")
    return text


def validator(schema: Any) -> "Validator":
    """Checks a schema against the draft that it names, and returns a `jsonschema` validator for it.

    The validator never fetches a remote `$ref`.
    """
    import jsonschema  # slow to import

    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        place, reason = error.json_path, error.message
        raise OptionError(f"The schema is not valid at {place}: {reason:.200}.") from None
    except (RecursionError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise OptionError(f"The schema is not valid, or is nested too deep: {error}.") from None
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
