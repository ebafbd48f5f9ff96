"""CEL with exact numbers, `concat` and `round`: the language of mappings, conditions and plan references."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator

from reach.protocol import expression_numbers as numbers
from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput
from reach.protocol.expression_cost import LOOP_MACROS, estimate_steps
from reach.protocol.expression_rewrite import box_literals, may_round, rewrite_operators

STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
LOOP = re.compile(rf"\.\s*(?:{'|'.join(LOOP_MACROS)})\s*\(")
CALLBACK_ERROR = re.compile(r"^Function '(?:_\w+|round)' error: [^:]+: \w+: (.*)\. Check function .*", re.S)
TYPE_NAMES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint")
# The library logs each error of a callback, which it also raises.
logging.getLogger("cel").setLevel(logging.ERROR)


class ExpressionError(InvalidInput, ValueError):
    code = "bad_expression"
    missing_key: str | None = None  # Set when the cause is a missing key.


def format_text(value: Any) -> str:
    return value if isinstance(value, str) else json_codec.encode(value).decode()


def concat(*parts: Any) -> str:
    return "".join(map(format_text, parts))


FUNCTIONS = {**numbers.FUNCTIONS, "concat": numbers.wrap_function(concat)}


class _Program:
    def __init__(self, source: str) -> None:
        import cel  # Slow to import, and most agents never need it.

        self._compile_cel = cel.compile
        self._source = box_literals(source)
        self.native = cel.compile(self._source)
        self.function_names = frozenset(self.native.functions())
        self.may_round = may_round(source)

    @cached_property
    def exact(self) -> Any:
        return self._compile_cel(rewrite_operators(self._source))


@lru_cache(maxsize=16_384)
def _compile_program(source: str) -> _Program:
    if len(source) > limits.EXPRESSION_CHARS:
        raise ExpressionError(f"an expression is limited to {limits.EXPRESSION_CHARS} characters")
    try:
        return _Program(source)
    except ValueError as error:
        raise ExpressionError(f"{source!r} is not valid CEL: {str(error).split('ERROR: ')[-1][:200]}") from error


def check_syntax(source: str) -> str:
    """Return `source`. Raises ExpressionError if it does not compile."""
    _compile_program(source)
    return source


def check_variable_names(source: str, known_names: Collection[str]) -> str:
    """Return `source`. Raises ExpressionError if it reads a variable that is not in `known_names`.

    At run time, a misspelt variable would only make the condition fail.
    """
    bound = {*known_names, *TYPE_NAMES, *re.findall(LOOP.pattern + r"\s*(\w+)", source)}
    if unknown_names := sorted(
        name for name in _compile_program(source).native.variables() if name not in bound and name[0] != "@"
    ):
        raise ExpressionError(f"{source!r} refers to {unknown_names[0]}; it can use {', '.join(known_names)}")
    return source


Expression = Annotated[str, AfterValidator(check_syntax)]


def evaluate(
    source: str, variables: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] | None = None
) -> Any:
    """Return the value of `source` as JSON data. Raises ExpressionError, which never quotes `variables`."""
    return Evaluation(variables, functions).evaluate_expression(source)


class Evaluation:
    """Evaluates expressions over the same variables, under one shared step limit and size limit."""

    def __init__(self, variables: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.variables = variables
        self._functions = functions or {}
        self._context: Any = None
        self.budget = numbers.StepBudget()
        self._rendered_bytes = 0

    @cached_property
    def has_long_number(self) -> bool:
        return numbers.has_long_number(dict(self.variables))

    def _execute(self, program: _Program, is_exact: bool) -> Any:
        if self._context is None:
            import cel

            variables = dict(self.variables)
            if self.has_long_number:
                variables = json_codec.map_scalars(variables, numbers.box_number)
            self._context = cel.Context(variables=variables, functions=FUNCTIONS)
        if not is_exact:
            return program.native.execute(self._context)
        for name in program.function_names.intersection(self._functions):
            self._context.add_function(name, numbers.wrap_function(self._functions[name]))
        with numbers.STEP_BUDGET.set(self.budget):
            value = program.exact.execute(self._context)
        self.budget.check_limit()  # CEL may have discarded the error, as `error || true` does.
        return json_codec.map_scalars(value, numbers.unbox_number)

    def _needs_exact_operators(self, program: _Program) -> bool:
        return program.may_round or self.has_long_number or not program.function_names.isdisjoint(self._functions)

    def estimate_total_steps(self, source: str) -> float:
        """Return the steps that will have been used once `source` is evaluated too."""
        is_exact = self._needs_exact_operators(_compile_program(source))
        return self.budget.used_steps + estimate_steps(source, self.variables, is_exact=is_exact)

    def evaluate_expression(self, source: str) -> Any:
        return DELEGATE.get()(self, source)

    def evaluate_directly(self, source: str) -> Any:
        program = _compile_program(source)
        is_exact = self._needs_exact_operators(program)
        self.budget.used_steps = self.estimate_total_steps(source)
        if self.budget.used_steps > limits.EXPRESSION_STEPS:
            raise ExpressionError(f"{source!r} could pass the limit of {limits.EXPRESSION_STEPS} steps on this data")
        try:
            return json_codec.to_json_value(self._execute(program, is_exact))
        except KeyError as error:
            missing_key_error = ExpressionError(f"{source!r} refers to {error}, which is missing")
            missing_key_error.missing_key = str(error.args[0])
            raise missing_key_error from error
        except Exception as error:
            reason = CALLBACK_ERROR.sub(r"\1", str(error))
            raise ExpressionError(f"{source!r} cannot be evaluated: {reason[:200]}") from error

    def evaluate_condition(self, source: str) -> bool:
        value = self.evaluate_expression(source)
        if not isinstance(value, bool):
            raise ExpressionError(f"{source!r} must be true or false")
        return value

    def render_template(self, template: Any) -> Any:
        if isinstance(template, dict):
            return {key: self.render_template(item) for key, item in template.items()}
        if isinstance(template, list):
            return [self.render_template(item) for item in template]
        if not isinstance(template, str) or "${" not in template:
            return template
        values = [
            self._evaluate_within_size_limit(text) if is_expression else text
            for is_expression, text in _split_template(template)
        ]
        return values[0] if len(values) == 1 else concat(*values)

    def _evaluate_within_size_limit(self, source: str) -> Any:
        value = self.evaluate_expression(source)
        self._rendered_bytes += len(json_codec.encode(value))
        if self._rendered_bytes > limits.PAYLOAD_BYTES:
            raise ExpressionError(f"{source!r} takes the values past the limit of {limits.PAYLOAD_BYTES} bytes")
        return value


# Evaluates each expression. A router replaces it, to keep costly ones off its event loop.
DELEGATE = ContextVar[Callable[[Evaluation, str], Any]]("expression_delegate", default=Evaluation.evaluate_directly)


def evaluate_condition(source: str, variables: Mapping[str, Any]) -> bool:
    """Return the value of the condition `source`. Raises ExpressionError if it is not a boolean."""
    return Evaluation(variables).evaluate_condition(source)


def _split_template(template: str) -> list[tuple[bool, str]]:
    """Split `template` into (is_expression, text) parts. `${…}` is an expression, and `$${` a literal `${`."""
    parts, position = [], 0
    while opening := re.compile(r"\$?\$\{").search(template, position):
        parts.append((False, template[position : opening.start()]))
        position = opening.end()
        if opening[0] == "$${":
            parts.append((False, "${"))
            continue
        depth, scan_end = 1, position + 2 * limits.EXPRESSION_CHARS  # Allows for surrounding spaces.
        for token in re.compile(STRING_LITERAL + "|[{}]").finditer(template, position, scan_end):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if not depth:
                parts.append((True, template[position : token.start()].strip()))
                position = token.end()
                break
        else:
            problem = f"not closed within the limit of {limits.EXPRESSION_CHARS} characters"
            problem = problem if scan_end < len(template) else "never closed"
            raise ExpressionError(f"a ${{ is {problem}; write $${{ for the characters themselves")
    return [part for part in (*parts, (False, template[position:])) if part != (False, "")]


def iter_embedded_expressions(template: Any) -> Iterator[str]:
    """Yield each `${…}` expression in the JSON value `template`."""
    if isinstance(template, str) and "${" in template:
        yield from (text for is_expression, text in _split_template(template) if is_expression)
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from iter_embedded_expressions(item)


def render(template: Any, variables: Mapping[str, Any]) -> Any:
    """Return the JSON value `template` with each `${…}` replaced by its value.

    An expression that is a whole string keeps its type. Substituted values are never evaluated.
    """
    return Evaluation(variables).render_template(template)
