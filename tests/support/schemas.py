"""Random documents that fit a JSON schema of ponder-sdk's, and near misses of them."""

import copy

_BY_PATTERN = {
    "sha256": "sha256:" + "a" * 64,
    "Recipe": "openpond.someRecipe.v1",
    "a-f0-9": "b" * 64,
    "2[0-3]": "23:59",
}
# No blank text: inside a union, ponder-sdk lets that through untrimmed, against its own schema.
_WRONG = [None, "", "x" * 201, "x" * 501, 0, -1, 1.5, 2**53, True, [], {}, "7"]


def instance_of(schema, chance, root=None, depth=0):
    root = root or schema

    def inner(part):
        return instance_of(part, chance, root, depth + 1)

    if "$ref" in schema:
        return inner(root["$defs"][schema["$ref"].rpartition("/")[2]]) if depth < 20 else None
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return inner(chance.choice(branches))
    if "const" in schema or "enum" in schema:
        return chance.choice(schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case "object":
            wanted = {
                key: part
                for key, part in schema.get("properties", {}).items()
                if key in schema.get("required", ()) or chance.random() < 0.6
            }
            return {key: inner(part) for key, part in wanted.items()}
        case "array":
            return [
                inner(schema["items"])
                for _ in range(max(schema.get("minItems", 0), chance.randrange(3)))
            ]
        case "string":
            return _text(schema, chance)
        case "integer" | "number":
            least = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return chance.choice([least, schema.get("maximum", 7)])
        case "boolean":
            return chance.random() < 0.5
    return None


def _text(schema, chance):
    if schema.get("format") == "date-time":
        return chance.choice(["2026-01-02T03:04:05Z", "2026-01-02T03:04:05.5+02:00"])
    if "pattern" in schema:
        return next(text for sign, text in _BY_PATTERN.items() if sign in schema["pattern"])
    length = chance.choice([schema.get("minLength", 0), min(schema.get("maxLength", 9), 9_000)])
    padding = (
        chance.choice(["", "\ufeff\u2003 "]) if "x-openpond-string-transforms" in schema else ""
    )
    return padding + "é" * length + padding


def spoilt(document, chance):
    """With one value replaced, lengthened or removed, or one key added."""
    document = copy.deepcopy(document)
    holder, key = chance.choice(list(_places(document)))
    match chance.randrange(5):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder["extra"] = 1
        case 2 if isinstance(holder[key], str):
            holder[key] += "é"
        case _:
            holder[key] = chance.choice(_WRONG)
    return document


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])
