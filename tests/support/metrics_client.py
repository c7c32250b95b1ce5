"""An HTTP client for `--metrics`, and a Prometheus server on the loopback interface."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from support.captures import require_dependency
from support.cli_processes import find_free_port_pair, wait_until
from support.paths import REPOSITORY_ROOT

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"


def find_executable(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:{REPOSITORY_ROOT}/build/debian/usr/bin")
    require_dependency(path, f"{name}, which .ci/run installs")
    return path


def http_get(port, path, **headers):
    """Return the status and the body. The status is 0 if the connection fails."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=40)) as connection:
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read()
        except ConnectionError, http.client.HTTPException:
            return 0, b""


class ScrapedMetrics:
    def __init__(self, body):
        self.body = body
        families = list(text_string_to_metric_families(body.decode()))
        self.samples = [sample for family in families for sample in family.samples]
        self.counters = {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in families
            for sample in family.samples
            if family.type != "gauge"
        }

    def select_samples(self, metric, /, **labels):
        expected_labels = {key: str(value) for key, value in labels.items()}.items()
        return [
            sample
            for sample in self.samples
            if sample.name == f"tasktap_{metric}" and expected_labels <= sample.labels.items()
        ]

    def __call__(self, metric, /, **labels):
        """Return the sum of the matching series, or None if there is none."""
        samples = self.select_samples(metric, **labels)
        return sum(sample.value for sample in samples) if samples else None


def scrape_metrics(port, condition=lambda page: True):
    """Poll /metrics, and return the first page for which `condition` is true."""
    parse_page = functools.lru_cache(1)(ScrapedMetrics)

    def scrape_once():
        status, body = http_get(port, "/metrics")
        if status == 200 and condition(page := parse_page(body)):
            return page
        time.sleep(0.05)
        return None

    return wait_until(scrape_once)


@contextlib.contextmanager
def start_prometheus(data_directory, ports_by_job):
    """Scrape `ports_by_job` and evaluate the alerts. Yield a function that calls Prometheus's API."""
    jobs = [
        {"job_name": name, "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": {"node": "n"}}]}
        for name, port in ports_by_job.items()
    ]
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {
        "global": intervals,
        "rule_files": [str(DEPLOY_DIRECTORY / "alerts.yaml")],
        "scrape_configs": jobs,
    }
    (data_directory / "prometheus.yml").write_text(json.dumps(config))
    port = find_free_port_pair()
    command = [find_executable("prometheus"), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    command += [
        f"--config.file={data_directory}/prometheus.yml",
        f"--storage.tsdb.path={data_directory}/tsdb",
    ]

    def call_api(path, **parameters):
        status, body = http_get(port, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or http_get(port, "/-/ready")[0] == 200)
            yield call_api
        finally:
            process.kill()


def connect_to_port(port):
    return socket.create_connection(("127.0.0.1", port), timeout=40)
