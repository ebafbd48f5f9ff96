from prometheus_client.parser import text_string_to_metric_families

from support.platform import send_http_request
from support.waiting import wait_until


def get_metric_values(worker, name, **labels):
    text = send_http_request("GET", f"http://{worker.env['REACH_HEALTH_LISTEN']}/metrics")[1].decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]


def test_metrics_count_calls_and_show_lag(platform):
    recorder, router = platform.stack.workers["recorder"], platform.stack.workers["router"]
    labels = {"tool": "return.get", "status": "failed"}
    before = sum(get_metric_values(recorder, "reach_calls_total", **labels))
    with platform.create_client() as client:
        for _ in range(3):
            client.begin().invoke("return.get", {"return_id": "RMA-0"})
        client.begin().invoke("made.up.by.an.agent")
    wait_until(lambda: sum(get_metric_values(recorder, "reach_calls_total", **labels)) == before + 3)
    wait_until(lambda: get_metric_values(recorder, "reach_calls_total", tool="", status="no_match"))
    assert not get_metric_values(recorder, "reach_calls_total", tool="made.up.by.an.agent")
    wait_until(lambda: get_metric_values(router, "reach_consumer_lag") == [0])
