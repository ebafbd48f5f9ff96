from functools import partial

import pytest

from support.imported_service import import_description


@pytest.fixture
def import_service(tmp_path):
    return partial(import_description, tmp_path)
