"""A proxy for the emulator that simulates DynamoDB's reads: unlimited concurrency, and a latency of 5 ms.

It replays the response to any read that it has forwarded since the last write, to exclude the emulator's processing
time. `GET /` returns and resets the round trip count, which is the length of the longest chain of sequential requests.
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

DELAY_SECONDS = 0.005
READ_OPERATIONS = ("BatchGetItem", "Query", "Scan", "TransactGetItems")
# Substrings of the servers' background polling requests, which are neither replayed nor counted.
POLL_SUBSTRINGS = (b'"reindex#', b'"follow-ups#', b'-meta"')


async def run_proxy(address, upstream_url):
    responses_by_request, round_trip_count = {}, 0

    async def handle_request(request):
        nonlocal round_trip_count
        if request.method == "GET":
            previous_count, round_trip_count = round_trip_count, 0
            return web.json_response(previous_count)
        body, chain_length = await request.read(), round_trip_count + 1
        is_read = request.headers["x-amz-target"].endswith(READ_OPERATIONS)
        is_poll = is_read and any(substring in body for substring in POLL_SUBSTRINGS)
        await asyncio.sleep(DELAY_SECONDS)
        if not is_read:
            responses_by_request.clear()
        if is_poll or body not in responses_by_request:
            async with session.post(upstream_url, data=body, headers=request.headers) as response:
                responses_by_request[body] = response.status, await response.read()
        if not is_poll:
            round_trip_count = max(round_trip_count, chain_length)
        status, response_body = responses_by_request[body]
        return web.Response(status=status, body=response_body)

    async with aiohttp.ClientSession() as session:
        application = web.Application(client_max_size=2**24)
        application.router.add_route("*", "/", handle_request)
        runner = web.AppRunner(application)
        await runner.setup()
        host, _, port = address.partition(":")
        await web.TCPSite(runner, host, int(port)).start()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(run_proxy(*sys.argv[1:]))
