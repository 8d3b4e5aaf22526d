"""A scripted DynamoDB endpoint, and the table that its tests use."""

import asyncio
import json
import zlib
from dataclasses import dataclass

from aiohttp import web

from common.store import Absent, Put, Record, Table


class Note(Record, frozen=True):
    id: str
    page: str = "1"
    text: str = ""


NOTES = Table("notes", Note, ("id", "page"))
TABLE_NAME = "test-notes"
PUT = Put(NOTES, Note("a"), Absent())


@dataclass
class Exchange:
    """One request, which blocks until the test sends its response."""

    action: str
    request: dict
    _response: asyncio.Future

    def send_response(self, payload=None, status=200, checksum=None):
        body = payload if isinstance(payload, bytes) else json.dumps(payload or {}).encode()
        headers = {"x-amz-crc32": str(checksum or zlib.crc32(body))}
        self._response.set_result(web.Response(body=body, status=status, headers=headers))

    def send_error(self, code, status=400, **details):
        self.send_response({"__type": f"com.amazonaws.dynamodb.v20120810#{code}", **details}, status)

    def cancel_transaction(self, *reasons):
        self.send_error("TransactionCanceledException", CancellationReasons=[{"Code": code} for code in reasons])

    def close_connection(self):
        self._response.set_result(None)

    @property
    def ids(self):
        return [key["id"]["S"] for key in self.request["RequestItems"][TABLE_NAME]["Keys"]]


def make_key(id):
    return {"id": {"S": id}, "page": {"S": "1"}}


def make_get_response(*ids, text=""):
    return {"Responses": {TABLE_NAME: [make_key(id) | {"text": {"S": text}} for id in ids]}}


async def respond_to_all(exchanges, respond, call):
    """Apply `respond` to every request until `call` completes, and return its result."""

    async def respond_forever():
        while True:
            respond(await exchanges.get())

    responder_task = asyncio.create_task(respond_forever())
    try:
        return await call
    finally:
        responder_task.cancel()
