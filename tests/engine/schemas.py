"""Seeded random JSON schemas, whose values are short enough for a random model to finish."""

import random

DEFINED = {"$ref": "#/$defs/pair"}
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
SCALARS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 7},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    {"type": ["string", "null"], "maxLength": 2},
    {"enum": ["tea", "naïve ☕", 'a "b"\n']},
    {"const": 1.5},
    {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    DEFINED,
]
KEYS = ["a", "ab", "Zone", "name", "日本"]


def random_schema(seed, depth=2):
    return _object(random.Random(seed), depth) | {"$defs": {"pair": PAIR}}


def _object(chance, depth):
    keys = chance.sample(KEYS, chance.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: _value(chance, depth - 1) for key in keys},
        "required": [key for key in keys if chance.random() < 0.7],
        "additionalProperties": False,
    }


def _value(chance, depth):
    if depth == 0 or chance.random() < 0.6:
        return chance.choice(SCALARS)
    if chance.random() < 0.5:
        return _object(chance, depth)
    least = chance.randint(0, 2)
    return {"type": "array", "items": _value(chance, depth - 1), "minItems": least, "maxItems": 2}
