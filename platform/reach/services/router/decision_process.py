"""Evaluates expressions and describes schema errors in a child process.

Both hold the GIL, so on a thread they would still block the event loop.
"""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from reach.domain.decision.parameters import describe_schema_errors
from reach.protocol import json_codec
from reach.protocol.expressions import Evaluation, ExpressionError
from reach.protocol.tool import SchemaValidator


def _initialize_child() -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()  # The parent may be killed.


# A plan's check alternates between its own variables and those of a rule.
@lru_cache(maxsize=2)
def _load_evaluation(pickled_variables: bytes) -> Evaluation:
    return Evaluation(pickle.loads(pickled_variables))


def _evaluate_in_child(pickled_variables: bytes, source: str, used_steps: float) -> tuple[Any, float]:
    """Return the value of `source` or its ExpressionError, and the steps used so far."""
    evaluation = _load_evaluation(pickled_variables)
    evaluation.budget.used_steps = used_steps
    try:
        return evaluation.evaluate_expression(source), evaluation.budget.used_steps
    except ExpressionError as error:
        return error, evaluation.budget.used_steps


def _describe_errors_in_child(validator: SchemaValidator, params_json: bytes) -> dict[str, str]:
    return describe_schema_errors(validator, json_codec.decode(params_json))


class DecisionProcess:
    """The child starts on first use, by one thread at a time. Each method raises BrokenExecutor if it has died."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._pickled_variables: WeakKeyDictionary[Evaluation, bytes] = WeakKeyDictionary()

    def evaluate_expression(self, evaluation: Evaluation, source: str) -> Any:
        """Block until the child has the value of `source`. Raises ExpressionError."""
        if evaluation not in self._pickled_variables:
            self._pickled_variables[evaluation] = pickle.dumps(evaluation.variables)
        arguments = self._pickled_variables[evaluation], source, evaluation.budget.used_steps
        value, evaluation.budget.used_steps = self._call_in_child(_evaluate_in_child, *arguments)
        if isinstance(value, ExpressionError):
            raise value
        return value

    def describe_schema_errors(self, validator: SchemaValidator, params: dict[str, Any]) -> dict[str, str]:
        return self._call_in_child(_describe_errors_in_child, validator, json_codec.encode(params))

    def _call_in_child[T, *Arguments](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_child)
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenExecutor:
            self.close()
            raise

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.kill_workers()
