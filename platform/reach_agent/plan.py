"""Building a plan in Python.

plan = Plan()
hold = plan.step("hold", "stock.reserve", {"sku": "P-1000", "quantity": 1})
plan.step("pay", "payment.charge", {"hold_id": hold.hold_id}, when=hold.quantity > 0)
"""

from collections.abc import Iterable
from typing import Any, NoReturn

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput

# The spelling of a literal is part of the digest that stored plans have.
_format_literal = json_codec.build_formatter(ensure_ascii=False)


def _format_cel(value: Any) -> str:
    return value._source if isinstance(value, Expression) else _format_literal(json_codec.to_json_value(value))


class Expression:
    """A value that is known only when the plan runs. Supports attribute access, indexing and comparison."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Expression:
        if name.startswith("_"):
            raise AttributeError(name)
        return Expression(f"{self._source}.{name}")

    def __getitem__(self, key: str | int) -> Expression:
        return Expression(f"{self._source}[{_format_cel(key)}]")

    def _apply_operator(self, operator: str, other: Any) -> Expression:
        return Expression(f"({self._source} {operator} {_format_cel(other)})")

    def __eq__(self, other: object) -> Expression:  # type: ignore[override]
        return self._apply_operator("==", other)

    def __ne__(self, other: object) -> Expression:  # type: ignore[override]
        return self._apply_operator("!=", other)

    def __lt__(self, other: Any) -> Expression:
        return self._apply_operator("<", other)

    def __le__(self, other: Any) -> Expression:
        return self._apply_operator("<=", other)

    def __gt__(self, other: Any) -> Expression:
        return self._apply_operator(">", other)

    def __ge__(self, other: Any) -> Expression:
        return self._apply_operator(">=", other)

    def __and__(self, other: Any) -> Expression:
        return self._apply_operator("&&", other)

    def __or__(self, other: Any) -> Expression:
        return self._apply_operator("||", other)

    def __invert__(self) -> Expression:
        return Expression(f"!({self._source})")

    def __bool__(self) -> NoReturn:
        raise InvalidInput("A step's result is not known yet: pass conditions as when=, joined with & | ~.")

    def __iter__(self) -> NoReturn:
        raise InvalidInput("A step's result is not known yet, so it cannot be looped over.")

    def __str__(self) -> NoReturn:
        raise InvalidInput("A step's result is not known yet: build text with expr('concat(…)').")

    def __repr__(self) -> str:
        return f"expr({self._source!r})"


class StepResult(Expression):
    def __init__(self, step_id: str) -> None:
        super().__init__(f"steps.{step_id}" if step_id.isidentifier() else f"steps[{_format_cel(step_id)}]")
        self._step_id = step_id


def expr(source: str) -> Expression:
    """Return the CEL `source`, over `steps`, `params` and `user`, as an Expression."""
    return Expression(f"({source})")


def _build_template(value: Any) -> Any:
    if isinstance(value, Expression):
        return "${" + value._source + "}"
    if isinstance(value, dict):
        return {key: _build_template(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_build_template(item) for item in value]
    if isinstance(value, str):
        return value.replace("${", "$${")  # Escaped, so that a user's text is never evaluated.
    json_value = json_codec.to_json_value(value)
    return _build_template(json_value) if isinstance(json_value, dict | list | str) else json_value


class Plan:
    """Steps run in parallel, except that each waits for those it refers to or is `after`."""

    def __init__(self, *, sequential: bool = False) -> None:
        self._sequential = sequential
        self._steps: list[dict[str, Any]] = []

    def step(
        self,
        id: str,
        tool: str,
        params: dict[str, Any] | None = None,
        *,
        after: Iterable[StepResult | str] | StepResult | str = (),
        when: Expression | str | bool | None = None,
        version: str | None = None,
        purpose: str | None = None,
    ) -> StepResult:
        """Add a step, and return an expression for its payload."""
        dependencies = [after] if isinstance(after, StepResult | str) else after
        step = {
            "id": id,
            "tool": tool,
            "params": _build_template(params or {}),
            "after": [
                dependency._step_id if isinstance(dependency, StepResult) else dependency for dependency in dependencies
            ],
            "when": when if when is None or isinstance(when, str) else _format_cel(when),
            "version": version,
            "purpose": purpose,
        }
        self._steps.append({name: value for name, value in step.items() if value})
        return StepResult(id)

    def to_intent_fields(self) -> dict[str, Any]:
        """Return the plan as fields of an intent."""
        return {"steps": self._steps, **({"mode": "sequential"} if self._sequential else {})}
