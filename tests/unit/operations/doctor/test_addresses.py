import pytest

from support.doctor import run_doctor


@pytest.mark.parametrize("password", ["hun/ter2", "hun@ter2", "hun@ter2/x"])
def test_malformed_addresses_are_reported_without_their_passwords(password):
    urls = {"URL": "hub:9090", "KAFKA": "kafka://broker:9092", "REDIS": "localhost:6379"}
    urls["POSTGRES"] = f"postgresql://reach:{password}@127.0.0.1/reach"
    problems = run_doctor({f"REACH_{name}": url for name, url in urls.items()})
    assert problems.keys() == {"hub", "kafka", "redis", "postgres"}
    assert all("Write " in text and "ter2" not in text for text in problems.values())
