"""Resolves a URL or a glob to the objects that exist, and to the credentials that can read them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from weather_service.ingest.readers.remote import RangesNotSupportedError, RemoteObject, parse_url
from weather_service.ingest.readers.source import Source

MAX_CONCURRENT_PROBES = 16
BINARY_SIGNATURES = (b"GRIB", b"CDF", b"\x89HDF", b"PK")  # content that is not an index page


class Probe(NamedTuple):
    signature: bytes = b""
    is_directory: bool = False
    supports_ranges: bool = True


def probe_url(source: Source, signature_bytes: int, marker_names: Sequence[str]) -> list[tuple[Source, Probe]]:
    """Return each file that `source` matches, and each directory that contains one of `marker_names`.

    Access is anonymous unless that is denied, because an IAM policy may not permit reading a public bucket.
    """

    def probe_matches(remote: RemoteObject) -> list[tuple[RemoteObject, Probe]]:
        matches = list(remote.expand_glob()) if remote.is_glob else [remote]
        with ThreadPoolExecutor(MAX_CONCURRENT_PROBES) as executor:
            probes = executor.map(lambda match: _probe_object(match, signature_bytes, marker_names), matches)
            return [(match, probe) for match, probe in zip(matches, probes, strict=True) if probe]

    with source.translate_errors(ValueError):
        remote = parse_url(source.location)
    source = replace(source, name=remote.url)
    with source.translate_errors():
        try:
            results = probe_matches(remote)
        except PermissionError:
            if remote.bucket.scheme.startswith("http"):
                raise
            results = probe_matches(remote.with_credentials())
    if not results:
        raise source.make_error("matches no file" if remote.is_glob else "does not exist")
    return [(replace(source, location=match.url, name=match.url, remote=match), probe) for match, probe in results]


def _probe_object(remote: RemoteObject, signature_bytes: int, marker_names: Sequence[str]) -> Probe | None:
    """Return None if nothing is there. A server may deny access to a directory, or respond with its index page."""
    probe, file_error = None, None
    try:
        with suppress(FileNotFoundError):
            probe = Probe(remote.read_prefix(signature_bytes)[0]) if remote.path else None
    except RangesNotSupportedError:
        probe = Probe(supports_ranges=False)
    except OSError as error:
        file_error = error
    if probe and probe.signature.startswith(BINARY_SIGNATURES):
        return probe
    for name in marker_names:
        try:
            if remote.join_path(name).is_present():
                return Probe(is_directory=True)
        except PermissionError:
            continue  # S3 denies access to a missing key if listing is not permitted
        except OSError as error:
            raise file_error or error from None
    if file_error:
        raise file_error
    return probe
