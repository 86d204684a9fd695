"""Download a file over HTTP with retries, and verify its SHA-256 digest."""

import hashlib
import logging
import tempfile
from collections.abc import Collection
from typing import Any, BinaryIO

import requests
import tenacity
import urllib3

from trainyard.errors import TrainyardError
from trainyard.runtime.progress import track_progress
from trainyard.storage.uri import RedactedUri
from trainyard.tls import create_tls_context

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
SOCKET_TIMEOUT_SECONDS = 20.0
MAX_DOWNLOAD_BYTES = 4 * 2**30


class DownloadError(TrainyardError):
    """A download failed, or its digest did not match."""


class _PermanentDownloadError(DownloadError):
    """A download failed in a way that a retry cannot fix."""


class _TlsAdapter(requests.adapters.HTTPAdapter):
    """Applies `create_tls_context` to both direct and proxied connections."""

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host_options, pool_options = super().build_connection_pool_key_attributes(*arguments, **options)
        return host_options, {**pool_options, "ssl_context": create_tls_context()}


def download_file(url: RedactedUri, digests: Collection[str]) -> BinaryIO:
    """Download `url` to a temporary file, which the caller must close.

    Raises:
        DownloadError: No attempt produced a file whose hexadecimal SHA-256 is in `digests`.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: type(error) is DownloadError),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(0.25),
        before_sleep=lambda state: log.warning("%s; retrying", state.outcome and state.outcome.exception()),
        reraise=True,
    )
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes the file
    retrying(_attempt_download, url, digests, file)
    file.seek(0)
    return file


def _attempt_download(url: RedactedUri, digests: Collection[str], file: BinaryIO) -> None:
    hasher = hashlib.sha256()
    content_length = 0
    file.seek(0)
    file.truncate()
    session = requests.Session()
    session.mount("https://", _TlsAdapter())
    try:
        with (
            session,
            session.get(url.get_unredacted(), stream=True, timeout=SOCKET_TIMEOUT_SECONDS) as response,
            track_progress("download") as report_progress,
        ):
            if (status := response.status_code) != 200:
                error_type = DownloadError if status in (408, 429) or status >= 500 else _PermanentDownloadError
                raise error_type(f"{url} returned HTTP status {status}")
            content_length = response.raw.length_remaining or 0
            # Do not decode the body, because some servers send a .tar.gz with `Content-Encoding: gzip`.
            while chunk := response.raw.read1(2**20, decode_content=False):
                file.write(chunk)
                hasher.update(chunk)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    raise _PermanentDownloadError(f"{url} exceeds the limit of {MAX_DOWNLOAD_BYTES // 2**30} GiB")
                report_progress(file.tell() / (content_length or MAX_DOWNLOAD_BYTES), f"{file.tell() / 1e6:.0f} MB")
        if hasher.hexdigest() in digests:
            return
        failure_reason = "returned unexpected content"
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        failure_reason = f"failed ({type(error).__name__})"  # the exception's message contains the unredacted URL
    size = f"{file.tell():,} of {content_length:,}" if content_length else f"{file.tell():,}"
    raise DownloadError(
        f"{url} {failure_reason}: got {size} bytes with SHA-256 {hasher.hexdigest()}, expected {' or '.join(digests)}"
    )
