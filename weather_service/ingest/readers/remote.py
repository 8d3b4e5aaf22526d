"""Objects at `s3://`, `gs://` and `http(s)://` URLs, read by byte range through obstore."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import urlopen

from obstore.exceptions import BaseError, GenericError, PermissionDeniedError, UnauthenticatedError
from obstore.store import GCSStore, HTTPStore, S3Store

ATTEMPT_COUNT = 3  # obstore retries a failed request itself, but not every interrupted response
RETRIES_PER_ATTEMPT = 3
INITIAL_BACKOFF_SECONDS = 0.25
READ_TIMEOUT_SECONDS = 30
REQUEST_TIMEOUT_SECONDS = 3600
MAX_COALESCED_GAP_BYTES = 4096
BLOCK_BYTES = 8192  # HDF5 reads its metadata in many small, nearby ranges
MAX_CACHED_BLOCKS = 1024
MAX_INDEX_PAGE_BYTES = 64 * 1024**2

_GLOB_PATTERN = re.compile(r"[*?\[]")


class RangesNotSupportedError(OSError):
    """The server responds to a range request with the entire object."""


@dataclass(frozen=True)
class Bucket:
    """The picklable description of a bucket or an HTTP server. It contains no credentials."""

    scheme: str
    host: str
    query: str = ""
    endpoint: str | None = None
    region: str | None = None
    signed: bool = False


@dataclass(frozen=True)
class RemoteObject:
    """A file, or the prefix of a Zarr store. Methods raise OSError, with a one-line message."""

    bucket: Bucket
    path: str

    @property
    def url(self) -> str:
        """Without the query and the user information, which may be secret."""
        return f"{self.bucket.scheme}://{self.bucket.host.rpartition('@')[2]}/{self.path}"

    def join_path(self, name: str) -> RemoteObject:
        return replace(self, path=f"{self.path}/{name}".lstrip("/"))

    def with_credentials(self) -> RemoteObject:
        return replace(self, bucket=replace(self.bucket, signed=True))

    def run_request[R](self, request: Callable[[], R]) -> R:
        """Run a call that reads from `open_prefix`, with the retries and the errors of the other methods."""
        return _retry_request(request)

    def open_prefix(self) -> Any:
        """Return an obstore store whose root is `path`."""
        return _open_store(self.bucket, self.path)

    def read_prefix(self, byte_count: int) -> tuple[bytes, int]:
        """Return the first bytes and the object's size. A presigned URL permits this request, but not HEAD."""

        def send_request() -> tuple[bytes, int]:
            response = _open_store(self.bucket).get(self.path, options={"range": (0, byte_count)})
            size = response.meta["size"]
            return bytes(response.bytes()), size

        return _retry_request(send_request)

    def read_ranges(self, byte_ranges: Sequence[Sequence[int]]) -> list[bytes]:
        """Read each pair of an offset and a length, concurrently."""
        starts, lengths = zip(*byte_ranges, strict=True)
        store = _open_store(self.bucket)
        buffers = _retry_request(
            lambda: store.get_ranges(self.path, starts=starts, lengths=lengths, coalesce=MAX_COALESCED_GAP_BYTES)
        )
        return list(map(bytes, buffers))

    def is_present(self) -> bool:
        try:
            _retry_request(lambda: _open_store(self.bucket).get(self.path))
        except FileNotFoundError:
            return False
        return True

    def download_to(self, path: Path) -> None:
        def send_request() -> None:
            with path.open("wb") as file:
                file.writelines(_open_store(self.bucket).get(self.path).stream())

        _retry_request(send_request)

    def expand_glob(self) -> Iterator[RemoteObject]:
        """Yield the files and prefixes that match `path`, in order. Only the directories with a wildcard are listed."""
        segments = self.path.split("/")
        index = next(index for index, segment in enumerate(segments) if _GLOB_PATTERN.search(segment))
        directory = replace(self, path="/".join(segments[:index]))
        for name in sorted(directory.list_names()):
            if fnmatchcase(name, segments[index]) and not name.startswith("."):
                match = directory.join_path("/".join([name, *segments[index + 1 :]]))
                if any(map(_GLOB_PATTERN.search, segments[index + 1 :])) and not _GLOB_PATTERN.search(name):
                    yield from match.expand_glob()
                else:
                    yield match

    def list_names(self) -> set[str]:
        if self.bucket.scheme.startswith("http"):
            return _retry_request(lambda: _list_index_page(self))
        listing = _retry_request(lambda: _open_store(self.bucket).list_with_delimiter(self.path or None))
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"] if entry["size"])]
        return {path.rpartition("/")[2] for path in paths}

    @property
    def is_glob(self) -> bool:
        return bool(_GLOB_PATTERN.search(self.path))


class RemoteFile(io.RawIOBase):
    """A seekable file for h5py. Small reads go through a block cache, and a large one fetches exactly its range."""

    def __init__(self, remote: RemoteObject, size: int) -> None:
        self._remote, self._size, self._position = remote, size, 0
        self._read_block = lru_cache(MAX_CACHED_BLOCKS)(
            lambda index: remote.read_ranges([(index * BLOCK_BYTES, BLOCK_BYTES)])[0]
        )

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if stop <= start:
            return 0
        if stop - start > BLOCK_BYTES:
            [data] = self._remote.read_ranges([(start, stop - start)])
        else:
            blocks = b"".join(map(self._read_block, range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1)))
            data = blocks[start % BLOCK_BYTES :][: stop - start]
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


def parse_url(url: str) -> RemoteObject:
    """Return the object at `url`, for anonymous access."""
    parts = urlsplit(url)
    if parts.scheme.startswith("http"):
        return RemoteObject(Bucket(parts.scheme, parts.netloc, parts.query), unquote(parts.path).strip("/"))
    path = url.partition("://")[2].partition("/")[2].strip("/")  # a key may contain `?` and `#`
    if parts.scheme == "s3":
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = None if endpoint else _find_s3_region(parts.netloc)
        return RemoteObject(Bucket("s3", parts.netloc, endpoint=endpoint, region=region), path)
    return RemoteObject(Bucket("gs", parts.netloc, endpoint=os.environ.get("STORAGE_EMULATOR_HOST")), path)


def _retry_request[R](request: Callable[[], R]) -> R:
    """Repeat `request` after a transient error, and convert obstore's errors to OSError."""
    for attempt in range(1, ATTEMPT_COUNT + 1):
        try:
            return request()
        except FileNotFoundError as error:
            raise FileNotFoundError("it does not exist") from error
        except (PermissionDeniedError, UnauthenticatedError) as error:
            raise PermissionError("access is denied") from error
        except (BaseError, OSError) as error:
            message = _format_error(error)
            if "Range request not supported" in message or "non-partial response" in message:
                raise RangesNotSupportedError(message) from error
            if re.search(r"\b40[13] (Forbidden|Unauthorized)", message):
                raise PermissionError("access is denied") from error
            if attempt == ATTEMPT_COUNT or not isinstance(error, GenericError | OSError):
                raise OSError(message) from error
    raise AssertionError("unreachable")


def _format_error(error: Exception) -> str:
    """Omit obstore's debug representation, and the query of a URL, which may contain a signature."""
    return re.sub(r"\?\S+", "", str(error).partition("\n")[0])[:400]


@lru_cache(maxsize=64)
def _open_store(bucket: Bucket, prefix: str = "") -> Any:
    options: dict[str, Any] = {
        "client_options": {
            "allow_http": (bucket.endpoint or f"{bucket.scheme}:").startswith("http:"),
            "timeout": timedelta(seconds=REQUEST_TIMEOUT_SECONDS),
            "read_timeout": timedelta(seconds=READ_TIMEOUT_SECONDS),
        },
        "retry_config": {
            "max_retries": RETRIES_PER_ATTEMPT,
            "retry_timeout": timedelta(seconds=READ_TIMEOUT_SECONDS),
            "backoff": {"init_backoff": timedelta(seconds=INITIAL_BACKOFF_SECONDS)},
        },
    }
    if bucket.scheme.startswith("http"):
        return HTTPStore(_format_http_url(RemoteObject(bucket, prefix)), **options)
    options |= {"prefix": prefix or None, "skip_signature": not bucket.signed}
    if bucket.scheme == "gs":
        options |= {"base_url": bucket.endpoint} if bucket.endpoint else {}
        return GCSStore(bucket.host, **options)
    options |= {name: value for name in ("endpoint", "region") if (value := getattr(bucket, name))}
    return S3Store(bucket.host, credential_provider=_create_aws_credentials() if bucket.signed else None, **options)


def _create_aws_credentials() -> Any:
    """Use botocore's credential chain, as the DynamoDB store does: obstore's own ignores profiles."""
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.get_session()
    if session.get_credentials() is None:
        raise PermissionError("access is denied, and there are no AWS credentials")
    return Boto3CredentialProvider(session)


@lru_cache(maxsize=64)
def _find_s3_region(bucket_name: str) -> str | None:
    """Return the region of a bucket, which S3 reports even if it denies access. obstore follows no region redirect."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    config = Config(signature_version=botocore.UNSIGNED, connect_timeout=10, retries={"max_attempts": ATTEMPT_COUNT})
    try:
        response = botocore.session.get_session().create_client("s3", config=config).head_bucket(Bucket=bucket_name)
    except ClientError as error:
        response = error.response
    except BotoCoreError as error:
        raise OSError(_format_error(error)) from error
    region: str | None = response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _format_http_url(remote: RemoteObject) -> str:
    bucket = remote.bucket
    return f"{bucket.scheme}://{bucket.host}/{quote(remote.path)}{bucket.query and '?'}{bucket.query}"


def _list_index_page(directory: RemoteObject) -> set[str]:
    """HTTP has no listing, so return the names that the directory's page links to."""
    url = _format_http_url(replace(directory, path=directory.path and f"{directory.path}/"))
    with urlopen(url, timeout=READ_TIMEOUT_SECONDS) as response:
        page = response.read(MAX_INDEX_PAGE_BYTES).decode(errors="replace")
    links = re.findall(r"""href=["']([^"'?#]+)["']""", page, re.IGNORECASE)
    paths = (unquote(urlsplit(urljoin(url, link)).path).strip("/").rpartition("/") for link in links)
    return {name for parent, _, name in paths if parent == directory.path and name}
