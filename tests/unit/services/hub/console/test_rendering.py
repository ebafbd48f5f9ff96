import pytest
from fastapi import Request
from jinja2 import UndefinedError

from reach.protocol.errors import NotFound
from reach.services.hub.console.rendering import render_page

REQUEST = Request({"type": "http", "path": "/", "query_string": b"", "headers": []})


def test_a_template_fails_on_an_undefined_attribute():
    error = NotFound("No such plan.")
    assert b"No such plan." in render_page(REQUEST, "error", error=error).body
    with pytest.raises(UndefinedError, match="message"):
        render_page(REQUEST, "error", error={"code": error.code})
