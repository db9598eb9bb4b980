"""The simulator against the latencies that were measured on a GPU."""

from benchmarks.routing.accuracy import TOLERANCE, compare


def test_p90_latencies_are_close_to_the_measured_ones_at_three_loads_for_each_role():
    comparisons = list(compare())
    assert [each.metric for each in comparisons] == ["ttft"] * 3 + ["itl"] * 3
    assert [each for each in comparisons if abs(each.error) > TOLERANCE] == []
