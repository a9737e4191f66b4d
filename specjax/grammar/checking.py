"""A schema as the user gave it: its text, and its own validity."""

import json
from collections.abc import Mapping
from typing import Any

from specjax.errors import OptionError

MAX_CHARACTERS = 100_000


def as_text(schema: Any) -> str:
    """A dict, or a class with `model_json_schema`, as JSON within the limits."""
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


def validator(schema: Any) -> Any:
    """Of a schema that is valid itself, by the draft that it names. It fetches nothing."""
    import jsonschema  # slow to import
    import referencing

    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise OptionError(
            f"The schema is not valid at {error.json_path}: {error.message:.200}."
        ) from None
    except (RecursionError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise OptionError(f"The schema is not valid, or is nested too deep: {error}.") from None
    return kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)
