"""The dashboard, the alerts and the documented queries, under Debian's Prometheus."""

import contextlib
import json
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

import tasktap

from support.cli_processes import (
    find_free_port_pair,
    start_supervisor,
    wait_until,
)
from support.metrics_client import (
    DEPLOY_DIRECTORY,
    find_executable,
    http_get,
    scrape_metrics,
    start_prometheus,
)
from support.paths import REFERENCE_DOCS_DIRECTORY, TESTS_DIRECTORY
from support.rows import PAST_NS

SPECIAL_CHARACTER_NAME = 'a"} 1\ntasktap_healthy 7 \\ \x1b[2J 核'
ESCAPED_NAME = 'a"} 1\\ntasktap_healthy 7 \\ \\x1b[2J 核'


class _VendorExporters(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            b'npu_chip_info_utilization{id="1",pod_name="train-0",namespace="ml"} 87\n'
            b'DCGM_FI_DEV_GPU_UTIL{gpu="1",device="nvidia1",pod="train-0",namespace="ml",Hostname="%s"} 94\n'
            % socket.gethostname().encode()
        )

    def log_message(self, *_):
        pass


def test_prometheus_answers_every_dashboard_alert_and_documented_query(tmp_path, run_directory):
    promtool = find_executable("promtool")
    port = find_free_port_pair()
    with contextlib.ExitStack() as stack:
        source = "synthetic:devices=2,rate=4000,flap=0,fault_after=1000"
        stack.enter_context(start_supervisor(run_directory, source, "feed", "--metrics", port))
        feed = stack.enter_context(
            tasktap.Feed(2, directory=run_directory, job=SPECIAL_CHARACTER_NAME, rank=0, block=True)
        )
        # The second task has no times, so it is lost.
        feed.add(1, [1, 2], SPECIAL_CHARACTER_NAME, [PAST_NS + 5, 0], [PAST_NS + 9, 0])
        page = scrape_metrics(port, lambda page: page("records_lost_total") and page("tasks_total", device=0))
        assert http_get(port, "/health")[1].startswith(b"lost 2 records at the source: ")
        vendor_server = stack.enter_context(HTTPServer(("127.0.0.1", 0), _VendorExporters))
        threading.Thread(target=vendor_server.serve_forever).start()
        stack.callback(vendor_server.shutdown)
        call_api = stack.enter_context(
            start_prometheus(tmp_path, {"tasktap": port, "vendors": vendor_server.server_port})
        )

        def run_query(expression):
            return call_api("query", query=expression)["result"]

        lint = subprocess.run([promtool, "check", "metrics"], input=page.body, capture_output=True)
        assert lint.returncode == 0
        assert lint.stdout + lint.stderr == b""

        dashboard = json.loads((DEPLOY_DIRECTORY / "dashboard.json").read_text())
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                expression = re.sub(r"\$(instance|device)", ".*", target["expr"])
                expression = expression.replace("$__rate_interval", "1m")
                wait_until(
                    lambda expression=expression: any(
                        series["value"][1] != "NaN" for series in run_query(expression)
                    )
                )
        for variable in dashboard["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert call_api(f"label/{label}/values", **{"match[]": selector.replace("$instance", ".*")})

        (group,) = yaml.safe_load((DEPLOY_DIRECTORY / "alerts.yaml").read_text())["groups"]
        for rule in group["rules"]:
            assert run_query(rule["expr"]) == []
            for selector in re.findall(r"tasktap_\w+(?:\{.*?\})?", rule["expr"]):
                wait_until(lambda selector=selector: run_query(selector))
        wait_until(lambda: {rule["health"] for rule in call_api("rules")["groups"][0]["rules"]} == {"ok"})

        manual = (REFERENCE_DOCS_DIRECTORY / "metrics.md").read_text()
        joins = re.findall(r"```promql\n(.*?)```", manual, re.DOTALL)
        assert len(joins) == 2
        for join in joins:
            (joined,) = wait_until(lambda join=join: run_query(join))
            assert {"1", "ml", "train-0"} <= set(joined["metric"].values())
        served_names = set(re.findall(r"^# TYPE (\w+)", page.body.decode(), re.MULTILINE))
        assert served_names == set(re.findall(r"^\| `(tasktap_\w+)", manual, re.MULTILINE))
        (escaped_series,) = run_query('tasktap_kernel_tasks_total{name=~"a.*核"}')
        assert escaped_series["metric"]["name"] == ESCAPED_NAME
        assert escaped_series["value"][1] == "1"


def test_alerts_fire_for_their_conditions_and_not_for_similar_ones():
    rule_tests_path = TESTS_DIRECTORY / "integration/deploy/alerts_test.yaml"
    result = subprocess.run(
        [find_executable("promtool"), "test", "rules", rule_tests_path], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    alerts = set(re.findall(r"alert: (\w+)", (DEPLOY_DIRECTORY / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)\n +exp_alerts", rule_tests_path.read_text()))
