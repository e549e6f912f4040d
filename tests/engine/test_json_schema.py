import pytest

from puna import Constraint, PunaError
from tests.engine.test_constraints import accepts

A = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
B = {"type": "object", "properties": {"b": {"type": "integer"}}, "required": ["b"]}
LISTED, MORE = '{"a":1}', '{"a":1,"b":2}'


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        (A, "%s"),
        ({"type": "array", "items": A}, "[%s]"),
        ({"type": "object", "additionalProperties": A}, '{"x":%s}'),
        ({"properties": {"allOf": {"anyOf": [A, {"type": "null"}], "default": None}}}, '{"allOf":%s}'),
        ({"$defs": {"A": A}, "properties": {"x": {"$ref": "#/$defs/A", "title": "X"}}}, '{"x":%s}'),
    ],
)
def test_an_object_has_only_the_properties_that_it_lists(schema, around):
    assert accepts(Constraint.json(schema), around % LISTED)
    assert not accepts(Constraint.json(schema), around % MORE)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        A | {"additionalProperties": True},
        A | {"required": ["a", "b"]},
        A | {"minProperties": 2},
        A | {"anyOf": [B]},
        A | {"$defs": {"B": B}, "$ref": "#/$defs/B"},
        {"allOf": [A, B]},
    ],
)
def test_a_schema_that_asks_for_other_properties_gets_them(schema):
    assert accepts(Constraint.json(schema), MORE)


@pytest.mark.parametrize(
    ("schema", "meant"), [({"properties": A["properties"]}, LISTED), ({"items": A}, "[]")]
)
def test_a_schema_without_a_type_means_an_object_or_an_array(schema, meant):
    assert accepts(Constraint.json(schema), meant)
    assert not accepts(Constraint.json(schema), '"prose"')


@pytest.mark.parametrize("fault", [{"properties": [1]}, {"required": 1}, {"required": [[]]}, {"anyOf": 1}])
def test_a_malformed_schema_gets_one_line(fault):
    with pytest.raises(PunaError, match="JSON schema cannot be used"):
        Constraint.json(A | fault)
