"""The weather client. It returns numpy arrays, a pandas DataFrame or an xarray Dataset."""

from tracegrid.client.weather.decoding import read_series
from tracegrid.client.weather.methods import AsyncWeatherClient, WeatherClient
from tracegrid.client.weather.requests import series_request
from tracegrid.client.weather.results import Block, Cell, Field, Miss, MissingHours, Normal, ResultList, Series

__all__ = [
    "AsyncWeatherClient",
    "Block",
    "Cell",
    "Field",
    "Miss",
    "MissingHours",
    "Normal",
    "ResultList",
    "Series",
    "WeatherClient",
    "read_series",
    "series_request",
]
