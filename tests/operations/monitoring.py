"""Clients for a server's health and metrics endpoints."""

import time
import urllib.request

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after timeout_seconds={timeout_seconds}"
        time.sleep(0.02)


def is_serving(address, service=""):
    with grpc.insecure_channel(address) as channel:
        response = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=10)
    return response.status == HealthCheckResponse.SERVING


def get_alb_status(address):
    """Return the status name of the default health check of AWS's Application Load Balancer."""
    with grpc.insecure_channel(address) as channel:
        return channel.stream_unary("/AWS.ALB/healthcheck").future(iter(()), timeout=10).code().name


def read_metric(address, name, **labels):
    """Return the sum of the samples of metric `name` that have all of `labels`."""
    samples = [sample for metric in _scrape_metrics(address) for sample in metric.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def read_metric_names(address):
    metrics = [metric for metric in _scrape_metrics(address) if metric.name.startswith("tracegrid_")]
    return {f"{metric.name}_total" if metric.type == "counter" else metric.name for metric in metrics}


def _scrape_metrics(address):
    with urllib.request.urlopen(f"http://{address}/metrics") as response:
        return list(text_string_to_metric_families(response.read().decode()))
