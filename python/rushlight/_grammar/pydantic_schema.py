"""Narrows Pydantic's schemas where they allow what its own validators refuse or throw away."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
# Pydantic reads a number through a double. A larger decimal can be a string.
_EXACT = {"exclusiveMinimum": -(10**15), "exclusiveMaximum": 10**15}
_KEYS = {
    "int": r"^(0|-?[1-9][0-9]*)$",
    "float": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?$",
    "bool": r"^(true|false)$",
}


class Generator(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _close(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _close(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _close(super().typed_dict_schema(schema))

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        result = _close(super().dict_schema(schema))
        if pattern := _KEYS.get(schema.get("keys_schema", {}).get("type")):
            result.setdefault("propertyNames", {"pattern": pattern})
        return result

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        # A default such as infinity has no JSON, and constrains nothing.
        return {k: v for k, v in super().default_schema(schema).items() if k != "default"}

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Allows a number, and also a string if there are no bounds, which a string can't keep."""
        bounds = {key: float(schema[name]) for name, key in _BOUNDS.items() if name in schema}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        forms: list[JsonSchemaValue] = []
        for after in range(digits + 1) if digits is not None and places is None else [places]:
            number: JsonSchemaValue = {"type": "number", "allOf": [bounds or _EXACT]}
            whole, fraction = "0|[1-9][0-9]*", r"(\.[0-9]+)?"
            if after is not None:
                number["multipleOf"] = float(f"1e-{after}")
                fraction = rf"(\.[0-9]{{1,{after}}})?" if after else ""
            if digits is not None:
                before = max(digits - after, 0)
                number |= {"exclusiveMinimum": -(10**before), "exclusiveMaximum": 10**before}
                whole = f"0|[1-9][0-9]{{0,{before - 1}}}" if before else "0"
            forms.append(number)
            if not bounds:
                forms.append({"type": "string", "pattern": f"^-?({whole}){fraction}$"})
        return {"anyOf": forms}


def _close(schema: JsonSchemaValue) -> JsonSchemaValue:
    """Forbids undeclared properties, unless the schema says otherwise."""
    declares = "properties" in schema or "patternProperties" in schema
    return {"additionalProperties": False, **schema} if declares else schema
