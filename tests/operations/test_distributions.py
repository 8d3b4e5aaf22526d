"""Both distributions, installed from a wheel and from a git URL, and run outside the checkout with no package index."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.servers import ServerProcess

PROJECT_ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = "clients", "common", "component_service", "tracegrid", "tracegrid_cli", "weather_service"
PIP_OPTIONS = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
CLIENT_PROGRAM = """
import sys
import grpc
from tracegrid import ComponentClient, WeatherClient, get_error_details

client = ComponentClient(sys.argv[1])
client.create([{"id": "V1"}, {"id": "B1", "parent_id": "V1"}])
try:
    client.get("V2")
except grpc.RpcError as error:
    print(client.lineage("B1")[0].id, *get_error_details(error).ids, WeatherClient(sys.argv[2]).datasets())
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the working tree's sources."""
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(PROJECT_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT_ROOT / name, directory)
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Add the sources"]):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        subprocess.run(command, cwd=directory, env=os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}, check=True)
    return directory


@pytest.fixture(params=["wheel", "git"])
def install_distribution(request, repository, tmp_path):
    """A function that installs the project in `subdirectory` into `tmp_path / "site"`, and returns its Distribution."""

    def run_pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", *arguments, *PIP_OPTIONS], cwd=tmp_path, check=True)

    def install_project(subdirectory):
        source = f"git+{repository.as_uri()}#subdirectory={subdirectory}"
        if request.param == "wheel":
            run_pip("wheel", repository / subdirectory)
            (source,) = tmp_path.glob("*.whl")
        run_pip("install", "--no-compile", "--target", "site", source)
        return Distribution.at(next((tmp_path / "site").glob("*.dist-info")))

    return install_project


def find_dependencies(root):
    """Return the installed distributions that `root` requires, directly or indirectly, by name."""
    dependencies, pending = {}, [(root, {""})]
    while pending:
        dependent, extras = pending.pop()
        for requirement in map(Requirement, dependent.requires or ()):
            is_required = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in extras)
            if is_required and (requirement.name not in dependencies or requirement.extras):
                dependencies[requirement.name] = distribution(requirement.name)
                pending.append((dependencies[requirement.name], {"", *requirement.extras}))
    return dependencies


def run_python(installed, *arguments):
    """Run Python with only `installed` and its declared dependencies importable, and return its stdout."""
    site_directory = Path(installed.locate_file(""))
    for dependency in find_dependencies(installed).values():
        # `google` is a namespace package that several distributions share.
        for parts in {file.parts[: 2 if file.parts[0] == "google" else 1] for file in dependency.files}:
            link = site_directory.joinpath(*parts)
            if not link.exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(dependency.locate_file(Path(*parts)))
    # -S disables the `site` module, and with it the packages of the test environment.
    return subprocess.check_output([sys.executable, "-S", *arguments], cwd=site_directory, text=True)


def test_client_distribution_calls_servers(install_distribution, sqlite_location):
    installed = install_distribution("clients/python")
    assert {file.parts[0] for file in installed.files if "dist-info" not in file.parts[0]} == {"tracegrid"}
    dependency_names = find_dependencies(installed).keys() - {"typing-extensions"}
    assert dependency_names == {"googleapis-common-protos", "grpcio", "numpy", "protobuf"}
    with (
        ServerProcess("components", sqlite_location) as component_server,
        ServerProcess("weather", sqlite_location) as weather_server,
    ):
        output = run_python(installed, "-c", CLIENT_PROGRAM, component_server.address, weather_server.address)
    assert output == "V1 V2 []\n"


def test_main_distribution_runs_commands(install_distribution, sqlite_location, tmp_path):
    installed = install_distribution(".")
    assert not [requirement for requirement in installed.requires if requirement.startswith("tracegrid")]
    parts_list = tmp_path / "parts.csv"
    parts_list.write_text("id,parent_id\nV1,\nB1,V1\n")
    run_python(installed, "-m", "tracegrid_cli", "components", "import", parts_list, "--store", sqlite_location)
    assert "B1" in run_python(installed, "-m", "tracegrid_cli", "components", "tree", "V1", "--store", sqlite_location)
