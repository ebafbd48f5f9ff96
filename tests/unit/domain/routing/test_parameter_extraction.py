import pytest

from reach.domain.routing.parameter_extraction import fill_parameters

SKU = {"type": "string", "pattern": r"^P-\d+$"}
EXAMPLE_FIELD = {"type": "string", "example": "A10086"}
STATUS = {"enum": ["open", "shipped", "partly_shipped", "已发货"]}
NUMBER = {"type": "integer", "examples": [1001], "maximum": 5000}


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        (SKU, "is P-1000 in stock?", "P-1000"),
        (SKU, "(sku:P-1000), I mean P-1000's stock.", "P-1000"),
        (SKU, "Ｐ－１０００还有货吗", "P-1000"),
        ({"anyOf": [SKU, {"type": "null"}]}, "P-7", "P-7"),
        (EXAMPLE_FIELD, "这个B20417还有没有货", "B20417"),
        (EXAMPLE_FIELD, "有没有B20417", "B20417"),
        (EXAMPLE_FIELD, "这个Ｂ２０４１７还有没有货", "B20417"),
        (STATUS, "list Shipped orders", "shipped"),
        (STATUS, "orders that are partly shipped", "partly_shipped"),
        (STATUS, "查已发货的订单", "已发货"),
        ({"$ref": "#/$defs/Status"}, "open orders", "open"),
        ({"enum": ["US", "EU"]}, "tell us the EU price", "EU"),
        (NUMBER, "order #4321", 4321),
        ({"example": "2027-01-31"}, "从2026-12-01开始", "2026-12-01"),
        ({"examples": ["a@example.com"]}, "orders of li.wei@example.org.", "li.wei@example.org"),
    ],
)
def test_the_only_matching_value_is_filled(field, text, value):
    assert fill_parameters(text, {"properties": {"x": field}, "$defs": {"Status": STATUS}}, {}) == {"x": value}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (SKU, "P-1000 or P-2000"),
        (SKU, "P-1000,P-2000"),
        (SKU, "P-1000 or p-2000"),
        (SKU, "P-1000 or P-2000/P-3000"),
        (SKU, "anything but not P-1000"),
        ({"pattern": r"P-\d+"}, "XP-1000 and P-1000-B"),
        (EXAMPLE_FIELD, "A4纸还有没有货"),
        (EXAMPLE_FIELD, "B204170"),
        (STATUS, "orders not yet shipped"),
        (STATUS, "不是已发货的订单"),
        (STATUS, "open or shipped"),
        (STATUS, "reopened orders"),
        ({"enum": ["in", "out"]}, "is it in stock"),
        (NUMBER, "P-1000 at 1234.50"),
        (NUMBER, "order 9999"),
        ({"type": "integer", "example": 100}, "about 1,500 units"),
        ({"example": "Berlin"}, "ship to Munich"),
        ({"pattern": r"\w+"}, "stock"),
        ({"pattern": "(a+)+b"}, "a" * 5000),
        ({"pattern": "("}, "P-1000"),
        ({"$ref": "#/properties/x"}, "P-1000"),
        (True, "P-1000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_value_is_not_filled(field, text):
    assert fill_parameters(text, {"properties": {"x": field}}, {}) == {}


def test_a_value_that_fits_two_parameters_fills_neither():
    schema = {"properties": {"old": SKU, "new": SKU, "status": STATUS}}
    assert fill_parameters("open swaps of P-1000", schema, {}) == {"status": "open"}
    assert fill_parameters("swap P-1000", schema, {"old": "P-1000"}) == {"old": "P-1000"}


def test_given_parameters_win_and_are_not_changed():
    given = {"sku": "P-1", "note": None}
    filled = fill_parameters("open orders of P-1000", {"properties": {"sku": SKU, "status": STATUS}}, given)
    assert filled == {"sku": "P-1", "note": None, "status": "open"}
    assert given == {"sku": "P-1", "note": None}


def test_a_long_number_in_a_text_keeps_its_digits():
    schema = {"properties": {"amount": {"type": "number", "minimum": 1, "pattern": "[0-9.]+"}}}
    assert str(fill_parameters("amount 12345678901234567.89", schema, {})["amount"]) == "12345678901234567.89"
