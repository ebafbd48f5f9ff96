from reach.domain.catalog.active_releases import get_active_releases


def test_only_releases_that_receive_calls_need_a_worker():
    percents = {"a@1.9.0": 100, "a@1.10.0": 100, "a@1.11.0": 5, "a@1.12.0": 0, "a@0.1.0": 100, "b@1.0.0": 0}
    assert get_active_releases(percents) == ["a@0.1.0", "a@1.10.0", "a@1.11.0"]
