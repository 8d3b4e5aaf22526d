"""Runs shell scripts that call grpcurl, with `buf curl` as a fallback if grpcurl is not installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

GRPCURL_SHIM = """grpcurl() { buf curl --protocol grpc --http2-prior-knowledge --data "$3" "http://$4/$5"; }\n"""


def run_script(script):
    """Run `script` in bash, and return the CompletedProcess with stderr merged into stdout."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = script if shutil.which("grpcurl") else GRPCURL_SHIM + script
    env = os.environ | {"PATH": search_path, "PYTHONUTF8": "1"}
    return subprocess.run(["bash", "-c", script], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
