"""Discovers the vendor modules of this package."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from tasktap import vendors
from tasktap.vendors.base import Vendor
lazy from tasktap.schemas.endpoints import Endpoint

_NON_VENDOR_MODULES = ("base", "common", "registry")


@functools.cache
def list_vendors() -> tuple[Vendor, ...]:
    """Return the `VENDOR` attribute of each vendor module, in order of module name."""
    module_names = sorted(module.name for module in pkgutil.iter_modules(vendors.__path__))
    return tuple(
        importlib.import_module(f"{vendors.__name__}.{module_name}").VENDOR
        for module_name in module_names
        if module_name not in _NON_VENDOR_MODULES
    )


def find_vendor_by_tap_source(source: str) -> Vendor | None:
    return next((vendor for vendor in list_vendors() if vendor.tap_source == source), None)


def list_device_schemes() -> list[str]:
    """Return the endpoint schemes of all vendors. The address of such an endpoint is a device number."""
    return [scheme for vendor in list_vendors() for scheme in vendor.endpoint_schemes]


def check_endpoints(endpoints: Iterable[Endpoint]) -> None:
    """Raise `TasktapError` if the name or the device of any of `endpoints` is invalid."""
    for endpoint in endpoints:
        endpoint.resolve_device(list_device_schemes())
