"""The weather RPCs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager

from common.cache import Cache
from common.concurrency import BackgroundTasks
from common.server.service import Service
from common.store import Store
from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.queries.catalog_cache import CatalogCache
from weather_service.queries.dataset_description import build_dataset_message
from weather_service.queries.result_cache import CACHE_TTL_SECONDS, ResultCache
from weather_service.queries.specs import AreaQuery
from weather_service.queries.streaming import stream_area, stream_points
from weather_service.requests import (
    QueryFactory,
    parse_area_request,
    parse_months_request,
    parse_normals_request,
    parse_series_request,
)
from weather_service.storage.catalog import SCHEMA


class WeatherServicer:
    def __init__(self, store: Store, catalog: CatalogCache, cache: ResultCache) -> None:
        self._store = store
        self._catalog = catalog
        self._cache = cache

    def stream_months(self, request: pb.StreamMonthsRequest) -> AsyncGenerator[bytes]:
        return self._stream_query(request.dataset, parse_months_request(request))

    def stream_series(self, request: pb.StreamSeriesRequest) -> AsyncGenerator[bytes]:
        return self._stream_query(request.dataset, parse_series_request(request))

    def stream_area(self, request: pb.StreamAreaRequest) -> AsyncGenerator[bytes]:
        return self._stream_query(request.dataset, parse_area_request(request))

    def stream_normals(self, request: pb.StreamNormalsRequest) -> AsyncGenerator[bytes]:
        return self._stream_query(request.dataset, parse_normals_request(request))

    async def list_datasets(self, request: pb.ListDatasetsRequest) -> pb.ListDatasetsResponse:
        views = await self._catalog.get_views()
        return pb.ListDatasetsResponse(datasets=map(build_dataset_message, views.values()))

    async def _stream_query(self, dataset_name: str, build_query: QueryFactory) -> AsyncGenerator[bytes]:
        query = build_query(await self._catalog.find_view(dataset_name))
        if isinstance(query, AreaQuery):
            responses = stream_area(self._store, self._cache, query)
        else:
            responses = stream_points(self._store, self._cache, query)
        async with aclosing(responses):
            async for response in responses:
                yield response


@asynccontextmanager
async def _open_servicer(store: Store, cache_bytes: int) -> AsyncGenerator[WeatherServicer]:
    tasks = BackgroundTasks()
    try:
        yield WeatherServicer(store, CatalogCache(store, tasks), Cache(cache_bytes, CACHE_TTL_SECONDS))
    finally:
        await tasks.drain(timeout_seconds=0)


SERVICE = Service(pb.DESCRIPTOR.services_by_name["WeatherService"], SCHEMA, _open_servicer)
