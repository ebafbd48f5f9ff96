from reach.domain.history.filters import format_time
from reach.protocol.call import PlannedStep, ValidatedPlan
from reach.services.hub.console import charts, formats, plan_graph


def test_a_chart_is_to_scale_and_breaks_its_line_where_nothing_was_measured():
    timeline = [{"at": format_time(at), "p50_ms": ms} for at, ms in ((0, 10), (60, 20), (120, None), (240, 0))]
    chart = charts.build_chart(
        {"since": format_time(0), "step_s": 60, "timeline": timeline}, 250, ["p50_ms"], formats.format_duration
    )
    heights = [[charts.BOTTOM - mark.y for mark in run] for run in chart.series["p50_ms"]]
    assert heights == [[65, 130], [0]]
    assert [label for _, label in chart.y_ticks] == ["0 ms", "10 ms", "20 ms"]


def test_one_failure_in_a_million_is_not_shown_as_full_success():
    assert [formats.format_percent(share) for share in (0.999999, 1, 0.29, None)] == ["99.9%", "100%", "29%", "–"]


def test_parallel_steps_share_a_column_and_implied_arrows_are_left_out():
    after = {"a": [], "b": ["a"], "c": ["a"], "d": ["a", "b", "c"]}
    steps = [
        PlannedStep(id=name, tool="t", after=dependencies, effect="write", undoable=True)
        for name, dependencies in after.items()
    ]
    layout = plan_graph.lay_out_plan(ValidatedPlan(steps=steps, snapshot={"id": "s", "time": format_time(0)}, ttl_s=1))
    a, b, c, d = layout.nodes
    assert a.x < b.x == c.x < d.x
    assert (
        b.y + plan_graph.COMPENSATION_OFFSET + plan_graph.HEIGHT
        < c.y
        <= layout.height - plan_graph.COMPENSATION_OFFSET - plan_graph.HEIGHT
    )
    assert len(layout.edges) == 4
