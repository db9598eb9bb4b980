from benchmarks.contenders import CONTENDERS
from benchmarks.failures import Refused
from benchmarks.overhead import report
from benchmarks.overhead.chart import draw
from benchmarks.overhead.measures import MEASURES, Sample, offered_rate
from benchmarks.overhead.results import Series
from benchmarks.overhead.rounds import Plan


def series(*values, failure=None):
    return Series([Sample(value) for value in values], failure)


def render(measure, row):
    plan = Plan([CONTENDERS[name] for name in row], [MEASURES[measure]], 3, 1.0, proxy_core=0)
    document = report.document(plan, {measure: row})
    return document["measures"][measure]["results"], report.markdown(document)


def test_the_ratio_is_the_median_of_same_round_ratios():
    # The ratio of the medians would be 1.4, and a miss.
    row = {"fast-vllm": series(70, 300, 280), "vllm-router": series(100, 200, 400)}
    assert "| 280 (0.70x) met | 200 |" in render("cpu-1kb", row)[1]
    assert "| 280 (0.70x) **missed** | 200 |" in render("cpu-128kb", row)[1]


def test_the_spread_is_the_middle_half_of_the_ratios():
    row = {"fast-vllm": series(1, 5, 6, 7, 20), "vllm-router": series(*[10] * 5)}
    assert "(0.60x, 0.50 to 0.70) met" in render("cpu-1kb", row)[1]


def test_each_dialect_has_its_own_target_and_routing_its_own_peer():
    row = {"fast-vllm": series(7), "fast-trtllm": series(7), "vllm-router": series(10)}
    assert "(0.70x) **missed** | 7.00 (0.70x) met |" in render("cpu-128kb", row)[1]
    row = {"fast-vllm": series(6), "smg": series(5)}
    assert "(1.20x) **missed**" in render("cpu-routed", row)[1]


def test_a_failure_in_any_round_leaves_no_number():
    row = {"fast-vllm": series(123, failure=Refused("status 400")), "vllm-router": series(1, 2, 3)}
    results, table = render("cpu-1kb", row)
    assert results["fast-vllm"] == {"status": "refused", "reason": "status 400"}
    assert "| refused [1] | 2.00 |" in table
    assert table.endswith("1. fast-vllm: status 400")


def test_nothing_is_judged_against_a_baseline_that_failed():
    row = {"fast-vllm": series(1, 2, 3), "vllm-router": series(9, failure=Refused("no"))}
    assert "| 2.00 | refused [1] |" in render("cpu-1kb", row)[1]


def test_start_up_is_judged_in_seconds_and_only_on_the_default_transport():
    assert "| 1.40 met |" in render("startup", {"fast-vllm": series(1.4)})[1]
    row = {"fast-vllm": series(1.6), "httpx-vllm": series(1.7)}
    assert "| 1.60 **missed** | 1.70 |" in render("startup", row)[1]


def test_the_chart_has_a_bar_for_each_ratio_and_none_for_a_failure():
    refused = series(failure=Refused("no"))
    row = {"fast-vllm": series(50), "smg": refused, "vllm-router": series(200)}
    plan = Plan([CONTENDERS[name] for name in row], [MEASURES["cpu-ids"]], 1, 1.0, proxy_core=0)
    (axes,) = draw(report.document(plan, {"cpu-ids": row})).axes
    assert [bar.get_width() for bar in axes.patches] == [0.25]


def test_a_slow_bystander_does_not_lower_the_offered_load():
    assert offered_rate({"fast-vllm": 6000, "vllm-router": 5000, "httpx-vllm": 100}) == 4000
    assert offered_rate({"smg": 3000, "httpx-vllm": 100}) == 80
