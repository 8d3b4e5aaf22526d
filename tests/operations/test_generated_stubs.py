"""The examples of docs/calling.md, run in a virtual environment that has gRPC but not Tracegrid."""

import asyncio
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from common.errors import Unavailable
from common.store import open_store
from component_service.servicer import SERVICE
from tests.operations.conftest import WRITE_TOKEN
from tests.support.faulty_store import FaultyStore
from tests.support.servers import serve_in_process

PROJECT_ROOT = Path(__file__).parents[2]
GRPC_LIBRARIES = "grpc", "grpc_tools", "google", "typing_extensions.py"


def read_first_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", (PROJECT_ROOT / "docs" / "calling.md").read_text(), re.DOTALL)[1]


def create_grpc_venv(directory):
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    for name in GRPC_LIBRARIES:
        (site_packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))


async def test_generated_stub_retries_lost_response(auth_files, sqlite_location, tmp_path):
    def run_shell(command):
        return subprocess.run(command, shell=True, cwd=client_directory, env=env, capture_output=True, text=True)

    venv_directory, client_directory = tmp_path / "venv", tmp_path / "client"
    create_grpc_venv(venv_directory)
    shutil.copytree(PROJECT_ROOT / "protos", client_directory / "protos")
    (client_directory / "client.py").write_text(read_first_code_block("python"))
    env = {"PATH": str(venv_directory / "bin"), "TRACEGRID_TOKEN": WRITE_TOKEN, "TRACEGRID_TLS_CA": str(auth_files.ca)}

    assert "No module named 'tracegrid'" in run_shell("python -c 'import tracegrid'").stderr
    protoc_result = run_shell(read_first_code_block("sh"))
    assert protoc_result.returncode == 0, protoc_result.stderr

    settings = {"tls_cert": auth_files.cert, "tls_key": auth_files.key, "tokens_file": auth_files.tokens}
    async with open_store(sqlite_location, "components") as sqlite_store:
        store = FaultyStore(sqlite_store)
        async with serve_in_process(SERVICE, store, **settings) as address:
            env["TRACEGRID_SERVER"] = address
            barrier = store.pause_request("transact_write", after=True)
            barrier.release(Unavailable("the response was lost"))
            client_result = await asyncio.to_thread(run_shell, "python client.py")
    assert client_result.stdout == "C1 is in M1\n", client_result.stderr
    assert barrier.reached.is_set()
