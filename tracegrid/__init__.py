"""Clients for Tracegrid's two services. A failed RPC raises `grpc.RpcError`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracegrid.client.components import AsyncComponentClient, ComponentClient
    from tracegrid.client.endpoint import Endpoint
    from tracegrid.client.errors import ErrorDetails, get_error_details
    from tracegrid.client.weather import AsyncWeatherClient, WeatherClient

__all__ = [
    "AsyncComponentClient",
    "AsyncWeatherClient",
    "ComponentClient",
    "Endpoint",
    "ErrorDetails",
    "WeatherClient",
    "get_error_details",
]

_MODULE_BY_KEYWORD = {"weather": "weather", "component": "components", "endpoint": "endpoint", "error": "errors"}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that a program that uses only the component client does not import numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'tracegrid' has no attribute {name!r}")
    module_name = next(module for keyword, module in _MODULE_BY_KEYWORD.items() if keyword in name.lower())
    return getattr(import_module(f"tracegrid.client.{module_name}"), name)
