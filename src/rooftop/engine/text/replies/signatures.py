"""The types that tools give their parameters, for the formats that write every value raw."""

from collections.abc import Mapping
from typing import Any

Types = frozenset[type]  # it is empty if the schema leaves the type open
Signature = Mapping[str, Types]

MAX_BRANCHES = 32  # of one parameter's schema, whose references may form a cycle
JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}


def signature_of(function: Mapping[str, Any]) -> Signature:
    root = function.get("parameters")
    properties = schema_at(root, "#/properties")
    if not isinstance(properties, Mapping):
        return {}
    return {key: types for key, schema in properties.items() if (types := _types(schema, root))}


def _types(schema: object, root: object) -> Types:
    found: set[type] = set()
    branches = [schema]
    for branch in branches:
        if not isinstance(branch, Mapping) or len(branches) > MAX_BRANCHES:
            return frozenset()
        if names := _listed(branch.get("type")):
            found.update(kind for name in names for kind in JSON_TYPES.get(str(name), ()))
        elif values := [branch["const"]] if "const" in branch else _listed(branch.get("enum")):
            found.update(map(type, values))
        elif parts := _listed(branch.get("anyOf") or branch.get("oneOf") or branch.get("allOf")):
            branches += parts
        else:
            branches.append(schema_at(root, branch.get("$ref")))
    return frozenset(found)


def _listed(value: object) -> list[object]:
    return [] if value is None else value[: MAX_BRANCHES + 1] if type(value) is list else [value]


def schema_at(schema: object, pointer: object) -> object:
    if not (isinstance(pointer, str) and pointer.startswith("#")):
        return None
    for key in pointer.split("/", MAX_BRANCHES)[1:]:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema
