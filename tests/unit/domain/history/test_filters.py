import pytest

from reach.domain.history.filters import Filters
from reach.protocol.errors import InvalidInput


@pytest.mark.parametrize("fields", [{"since": "yesterday"}, {"until": "5w"}, {"status": "fine"}, {"agent": "a\0"}])
def test_invalid_filter_error_names_the_field(fields):
    with pytest.raises(InvalidInput, match=next(iter(fields))):
        Filters.parse(**fields)
