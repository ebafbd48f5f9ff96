"""Expressions that read `user`, `identity` or `session` when the call has none.

CEL would see null, and a request built from null reaches the backend as its shared account. So the variable counts as
missing, unless the expression compares it with null and thereby handles that case itself.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from reach.protocol.expressions import STRING_LITERAL

IDENTITY_VARIABLES = ("user", "identity", "session")
SET_IDENTITY_HINT = "The application sets it, not the model: over MCP, with the header Reach-User or Reach-Session."
SIGN_IN_HINT = "Send the user's access token as the bearer, or pass it to begin(user_token=…)."


def get_identity_hint(name: str) -> str:
    """Return how a caller provides the identity variable `name`."""
    return SIGN_IN_HINT if name == "identity" else SET_IDENTITY_HINT


@lru_cache(maxsize=16_384)
def find_required_identities(source: str) -> tuple[str, ...]:
    """Return the identity variables that the CEL `source` reads without comparing them with null."""
    code = re.sub(STRING_LITERAL, "''", source)
    return tuple(
        name
        for name in IDENTITY_VARIABLES
        if re.search(rf"(?<![\w.]){name}\b", code)
        and not re.search(rf"(?<![\w.]){name}\s*[!=]=\s*null\b|\bnull\s*[!=]=\s*{name}\b(?![.\[])", code)
        and not re.search(rf"\(\s*{name}\s*,[^()]*(?<![\w.]){name}\b", code)  # A macro's own variable.
    )


def find_missing_identities(source: str, variables: Mapping[str, Any]) -> list[str]:
    """Return the identity variables that `source` requires and that are null or empty in `variables`."""
    return [name for name in find_required_identities(source) if not variables.get(name)]
