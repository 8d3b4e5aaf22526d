"""The two services, by name. Each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.server.service import Service

DEFAULT_PORTS = {"weather": 50051, "components": 50052}
_PACKAGE_NAMES = {"weather": "weather_service", "components": "component_service"}


def load_service(name: str) -> Service:
    service: Service = import_module(f"{_PACKAGE_NAMES[name]}.servicer").SERVICE
    return service
