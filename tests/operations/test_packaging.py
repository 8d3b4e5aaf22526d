"""The wheel, the Dockerfile, and the commands in docker-compose.yml. No container is started."""

import contextlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from tests.operations.monitoring import wait_until
from tests.support.cli import invoke_cli
from tests.support.servers import find_free_address
from tracegrid import ComponentClient, WeatherClient

PROJECT_ROOT = Path(__file__).parents[2]
COMPOSE_SERVICES = yaml.safe_load((PROJECT_ROOT / "docker-compose.yml").read_text())["services"]
SERVER_NAMES = "weather", "components"


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    """The directory of an extracted wheel, built from only the files that .dockerignore includes."""
    context, dist_directory, install_directory = map(tmp_path_factory.mktemp, ("context", "dist", "install"))
    patterns = (PROJECT_ROOT / ".dockerignore").read_text().splitlines()
    for name in (pattern.removeprefix("!") for pattern in patterns if pattern.startswith("!")):
        if (PROJECT_ROOT / name).is_dir():
            shutil.copytree(PROJECT_ROOT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(PROJECT_ROOT / name, context)
    (wheel,) = WheelBuilder(str(context)).build(directory=str(dist_directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(install_directory)
    return install_directory


def test_wheel_contains_every_package_file(unpacked_wheel):
    wheel_files = {path.relative_to(unpacked_wheel).as_posix() for path in unpacked_wheel.rglob("*") if path.is_file()}
    packaged_files = {name for name in wheel_files if ".dist-info/" not in name}
    packages = {path.parent for path in PROJECT_ROOT.glob("*/__init__.py")}
    packages -= {PROJECT_ROOT / "tests", PROJECT_ROOT / "benchmarks"}
    source_paths = (path for package in packages for path in package.rglob("*") if "__pycache__" not in path.parts)
    assert packaged_files == {path.relative_to(PROJECT_ROOT).as_posix() for path in source_paths if path.is_file()}


def test_image_user_is_not_root():
    lines = (PROJECT_ROOT / "Dockerfile").read_text().splitlines()
    user_id = [line.split()[1] for line in lines if line.startswith("USER ")][-1]
    assert int(user_id) > 0


def test_compose_publishes_ports_on_loopback():
    for name in ("dynamodb", *SERVER_NAMES):
        (port_mapping,) = COMPOSE_SERVICES[name]["ports"]
        host, _, port = port_mapping.split(":")
        assert host == "127.0.0.1"
        assert COMPOSE_SERVICES[name]["healthcheck"]["test"][-1].endswith(f"127.0.0.1:{port}")


@pytest.mark.parametrize("name", SERVER_NAMES)
def test_serve_accepts_compose_command(name, accepted_addresses):
    invoke_cli(*COMPOSE_SERVICES[name]["command"], env=COMPOSE_SERVICES[name]["environment"])
    assert accepted_addresses == [f"0.0.0.0:{COMPOSE_SERVICES[name]['ports'][0].rpartition(':')[2]}"]


@pytest.mark.usefixtures("dynamodb_location")
def test_compose_commands_run_against_emulator(moto_endpoint, tmp_path):
    """The commands and health checks are unmodified, except that their addresses are replaced by loopback ones."""
    addresses = {name: find_free_address() for name in SERVER_NAMES}

    def start_process(name, command):
        assert COMPOSE_SERVICES[name]["environment"]["AWS_ENDPOINT_URL"] == "http://dynamodb:8000"
        env = {key: os.environ[key] for key in ("AWS_EC2_METADATA_DISABLED", "AWS_CONFIG_FILE")}
        env |= COMPOSE_SERVICES[name]["environment"] | {"AWS_ENDPOINT_URL": moto_endpoint}
        program, *arguments = (addresses[name] if ":5005" in argument else argument for argument in command)
        return subprocess.Popen([Path(sys.executable).with_name(program), *arguments], env=env, cwd=tmp_path)

    def start_service(name):
        return start_process(name, ["tracegrid", *COMPOSE_SERVICES[name]["command"]])

    def is_healthy(name):
        return start_process(name, COMPOSE_SERVICES[name]["healthcheck"]["test"][1:]).wait() == 0

    assert start_service("init").wait() == 0
    assert not is_healthy("weather")
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(start_service(name)) for name in SERVER_NAMES]
        for server in servers:
            stack.callback(server.terminate)
        wait_until(lambda: all(map(is_healthy, SERVER_NAMES)))
        with WeatherClient(addresses["weather"]) as weather_client, ComponentClient(addresses["components"]) as client:
            assert weather_client.datasets() == []
            client.create([{"id": "V1"}, {"id": "B1", "parent_id": "V1"}])
            assert client.lineage("B1")[0].id == "V1"
    assert [server.returncode for server in servers] == [0, 0]
