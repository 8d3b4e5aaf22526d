"""The committed stores, and functions that restore a copy of one on either backend."""

import json
import os
import shutil
import urllib.request
from pathlib import Path

FIXTURE_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/first-rework.binpb"))
"""The stores that `scenario` wrote, one for each format version, oldest first."""
EXTENDED_FIXTURE_DIRECTORY = Path(__file__).parent / "v1-extended"
"""A second format 1 store. `test_extended_store` describes it."""
TABLE_PREFIX = "fixture"


def call_dynamodb(action, **request):
    """Send plain JSON, independently of the DynamoDB backend under test. Emulators do not verify the signature."""
    headers = {
        "content-type": "application/x-amz-json-1.0",
        "x-amz-target": f"DynamoDB_20120810.{action}",
        "authorization": "AWS4-HMAC-SHA256 Credential=test/20200101/us-east-1/dynamodb/aws4_request, Signature=0",
    }
    http_request = urllib.request.Request(os.environ["AWS_ENDPOINT_URL"], json.dumps(request).encode(), headers)
    with urllib.request.urlopen(http_request) as response:
        return json.load(response)


def restore_to_sqlite(fixture_directory, tmp_path):
    """Copy the fixture into `tmp_path`, and return the store location."""
    return f"sqlite:{shutil.copytree(fixture_directory, tmp_path / 'restored')}"


def restore_to_dynamodb(fixture_directory, _):
    """Send the fixture's CreateTable and PutItem requests to the emulator, and return the store location."""
    for action, request in map(json.loads, (fixture_directory / "dynamodb.jsonl").read_text().splitlines()):
        call_dynamodb(action, **request)
    return f"dynamodb:{TABLE_PREFIX}"
