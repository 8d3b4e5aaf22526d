"""Zip archives, as the Climate Data Store delivers them."""

import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from weather_service.domain import limits
from weather_service.ingest.readers.source import Source
from weather_service.ingest.scratch import require_free_space

IGNORED_SUFFIXES = {".txt", ".md", ".pdf", ".json", ".xml", ".html", ".png", ".idx"}
SUPPORTED_COMPRESSION = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile decompresses others in unbounded memory


def extract_archive(source: Source, directory: Path) -> list[Source]:
    """Extract the data members into `directory`. Each file is named by its index, which prevents path traversal."""
    errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
    with source.translate_errors(*errors), zipfile.ZipFile(source.location) as archive:
        members = [member for member in archive.infolist() if _is_data_member(member)]
        _validate_members(source, members, directory)
        extracted = []
        for index, member in enumerate(members):
            path = directory / str(index)
            with archive.open(member) as member_file, path.open("wb") as output_file:
                shutil.copyfileobj(member_file, output_file)  # zipfile stops at the declared size
            extracted.append(Source(str(path), f"{member.filename[:200]} in {source.name}", source.options))
        return extracted


def _is_data_member(member: zipfile.ZipInfo) -> bool:
    path = PurePosixPath(member.filename)
    return not (member.is_dir() or path.name.startswith(".") or path.suffix.lower() in IGNORED_SUFFIXES)


def _validate_members(source: Source, members: list[zipfile.ZipInfo], directory: Path) -> None:
    if not 0 < len(members) <= limits.MAX_ZIP_MEMBERS:
        raise source.make_error(
            f"contains {len(members):,} data files, but must contain 1 to {limits.MAX_ZIP_MEMBERS:,}"
        )
    if any(member.compress_type not in SUPPORTED_COMPRESSION for member in members):
        raise source.make_error("uses a compression method other than deflate: extract it first")
    archive_bytes, extracted_bytes = Path(source.location).stat().st_size, sum(member.file_size for member in members)
    if extracted_bytes > max(limits.ZIP_RATIO_CHECK_THRESHOLD_BYTES, archive_bytes * limits.MAX_ZIP_EXPANSION_RATIO):
        raise source.make_error(
            f"would expand from {archive_bytes:,} to {extracted_bytes:,} bytes, and the limit is"
            f" {limits.MAX_ZIP_EXPANSION_RATIO} times its size"
        )
    require_free_space(directory.parent, extracted_bytes, f"extracting {source.name}")
