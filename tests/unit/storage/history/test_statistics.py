from reach.storage.history.statistics import estimate_percentile_ms


def test_percentiles_come_from_the_right_bucket():
    histogram = [0, 0, 0, 0, 90, 0, 0, 0, 10] + [0] * 9
    assert (estimate_percentile_ms(histogram, 0.45), estimate_percentile_ms(histogram, 0.95)) == (8.5, 75)
    assert estimate_percentile_ms([0] * 18, 0.5) is None
