"""Wraps the MinIO SDK with retries, error translation, response validation and conditional writes."""

import functools
import logging
import os
import random
import re
import ssl
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

import urllib3
from minio import Minio
from minio.error import InvalidResponseError, S3Error, ServerError

from trainyard.errors import InputError
from trainyard.storage.path import PathNotFoundError, StorageError
from trainyard.storage.s3.config import S3Config, read_environment
from trainyard.storage.s3.credentials import CredentialsProvider, CredentialsUnavailableError, find_credentials
from trainyard.tls import create_tls_context

log = logging.getLogger(__name__)

#: While true, uploads carry `If-None-Match: *`. The SDK has no parameter for that header.
if_none_match = ContextVar("if_none_match", default=False)

_REQUEST_TIMEOUT = urllib3.Timeout(connect=5, read=30)
_XML_ROOT_PATTERN = re.compile(rb"\s*(?:<\?xml[^>]*>\s*)?<(?:\w+:)?(\w+)")

#: The retry timeout for an endpoint that has responded before, and so may be restarting.
OUTAGE_TIMEOUT_SECONDS = 180
#: The retry timeout for an endpoint that has never responded, and so is probably mistyped.
INITIAL_CONNECT_TIMEOUT_SECONDS = 8
#: The attempt limit for a failure that is not an outage. It is low because each attempt may upload a large object.
MAX_FAILED_ATTEMPTS = 6
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 3.0

_OUTAGE_STATUSES = {408, 429, 500, 502, 503, 504}
_OUTAGE_CODES = {
    "BandwidthLimitExceeded",
    "InternalError",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "TooManyRequests",
}
#: A conflict with a concurrent request, or a body or a part that was lost or corrupted in transit.
_RETRYABLE_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InvalidPart",
    "NoSuchUpload",
    "OperationAborted",
    "XAmzContentSHA256Mismatch",
}
_DENIAL_CODES = {"AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"}
_INVALID_KEY_CODES = {"KeyTooLongError", "XMinioInvalidObjectName"}
_CONDITION_CODES = {"PreconditionFailed", "NotImplemented", "InvalidArgument", "InvalidRequest"}
_PERMANENT_CODES = {"NoSuchBucket", "NoSuchKey"} | _DENIAL_CODES | _INVALID_KEY_CODES | _CONDITION_CODES

#: The endpoints that have responded to this process, or to its parent.
_responding_endpoints: set[str] = set()


class LostWriteError(Exception):
    """The store acknowledged a write, but does not hold what was written."""


class ConditionalWriteError(Exception):
    """The store rejected a write with `If-None-Match`."""

    def __init__(self, code: str | None) -> None:
        super().__init__(code)
        #: False means that the store does not support conditional writes.
        self.object_exists = code == "PreconditionFailed"


_CONNECTION_ERRORS = (urllib3.exceptions.HTTPError, ServerError, CredentialsUnavailableError)
_OPERATION_ERRORS = (*_CONNECTION_ERRORS, S3Error, InvalidResponseError, ParseError, LostWriteError, OSError)


class S3Client:
    """Runs operations on the store that the variables in `environment` configure."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.config = S3Config.load(environment)
        #: The buckets that are known to preserve `//` in a key.
        self.key_preserving_buckets: set[str] = set()
        self._environment = environment
        self._endpoint = self.config.endpoint.url
        self._credentials: CredentialsProvider | None = None

    def run[T](self, operation: Callable[[Minio], T], verb: str, uri: str) -> T:
        """Return the result of `operation`, which must be idempotent. `verb` and `uri` appear in error messages.

        The whole operation is retried, because the SDK retries neither a truncated body nor a multipart upload.

        Raises:
            PathNotFoundError: The object does not exist.
            InputError: The bucket does not exist, the key is invalid, or access is denied.
            ConditionalWriteError: `if_none_match` is set, and the store rejected the conditional write.
            StorageError: Any other failure, after the retries.
        """
        # Amazon S3 bucket names are global, so a MinIO bucket's name probably belongs to another account there.
        if uri.startswith("minio://") and not self._is_explicitly_configured():
            raise InputError(f"cannot {verb} {uri}: set AWS_ENDPOINT_URL to the store's endpoint")
        try:
            result = self._run_with_retries(operation)
        except _OPERATION_ERRORS as error:
            if isinstance(error, S3Error | LostWriteError):
                _responding_endpoints.add(self._endpoint)
            else:
                _responding_endpoints.discard(self._endpoint)  # so that the cleanup does not wait for the outage again
            raise self._translate_error(error, verb, uri) from None
        self.mark_responding()
        return result

    def mark_responding(self) -> None:
        """Treat the next failure as an outage, for a worker whose launcher has already reached the store."""
        _responding_endpoints.add(self._endpoint)

    def _is_explicitly_configured(self) -> bool:
        has_region_variable = bool(self._environment.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"})
        return self.config.has_explicit_endpoint or has_region_variable

    @functools.cached_property
    def _sdk(self) -> Minio:
        """The SDK client. It is created inside the retry loop, because finding credentials may send a request."""
        self._credentials = find_credentials(self._environment, self.config.region)
        return Minio(
            str(self.config.endpoint.netloc),
            secure=self.config.endpoint.scheme == "https",
            region=self.config.region,
            credentials=self._credentials,
            http_client=_create_pool_manager(self.config),
        )

    def _run_with_retries[T](self, operation: Callable[[Minio], T]) -> T:
        has_responded = self._endpoint in _responding_endpoints
        timeout_seconds = OUTAGE_TIMEOUT_SECONDS if has_responded else INITIAL_CONNECT_TIMEOUT_SECONDS
        deadline = None
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        outage_count = failed_attempt_count = 0
        while True:
            try:
                return operation(self._sdk)
            except _OPERATION_ERRORS as error:
                if _is_outage(error):
                    outage_count += 1
                    # The timeout starts at the first failure, because a large transfer alone may exceed it.
                    deadline = deadline or time.monotonic() + timeout_seconds
                    if time.monotonic() + backoff_seconds > deadline:
                        raise
                    if outage_count == 3:
                        log.warning("the store at %s is unavailable; retrying", self._endpoint)
                else:
                    failed_attempt_count += 1
                    if not _is_retryable(error) or failed_attempt_count == MAX_FAILED_ATTEMPTS:
                        raise
            # The jitter uses `SystemRandom`, which neither depends on nor advances the seeded global generator.
            time.sleep(backoff_seconds * random.SystemRandom().uniform(0.5, 1))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _translate_error(self, error: Exception, verb: str, uri: str) -> Exception:
        prefix = f"cannot {verb} {uri}"
        if not isinstance(error, S3Error):
            cause = str(error)
            if isinstance(error, InvalidResponseError):  # a proxy's error page may repeat the request's headers
                cause = f"the response, with status {error._code}, is not valid for an S3 store"
            elif isinstance(error, ParseError):
                cause = "the response is not valid XML"
            proxy = self.config.proxy
            route = f"{self._endpoint} through the proxy {proxy.netloc}" if proxy else self._endpoint
            return StorageError(self._redact(f"{prefix} at {route}: {cause}"))
        if if_none_match.get() and error.code in _CONDITION_CODES:
            return ConditionalWriteError(error.code)
        if error.code == "NoSuchKey":
            return PathNotFoundError(f"there is no file {uri}")
        if error.code == "NoSuchBucket":
            return InputError(f"{prefix}: the bucket {uri.split('/')[2]!r} does not exist")
        if error.code in _INVALID_KEY_CODES:
            return InputError(f"{prefix}: the store does not accept this key ({error.code}); check it for //")
        if error.code in _DENIAL_CODES:
            advice = "Check the credentials and their permissions" if self._credentials else "No credentials are set"
            return InputError(
                f"{prefix}: the store denied access ({error.code}). {advice}: "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        return StorageError(self._redact(f"{prefix}: {error.code}: {error.message}"))

    def _redact(self, message: str) -> str:
        return self._credentials.redact(message) if self._credentials else message


def _is_outage(error: Exception) -> bool:
    """Return whether `error` means that the store is down or overloaded. Such errors are retried until a timeout."""
    if isinstance(error, S3Error):
        status = error.response.status
        return status != 200 and (status in _OUTAGE_STATUSES or error.code in _OUTAGE_CODES)
    if isinstance(error, InvalidResponseError):
        return error._code != 200  # the SDK has no accessor for the status
    return isinstance(error, _CONNECTION_ERRORS)


def _is_retryable(error: Exception) -> bool:
    """Return whether `error`, which is not an outage, is retried up to `MAX_FAILED_ATTEMPTS` times."""
    if isinstance(error, S3Error):
        return error.code in _RETRYABLE_CODES or (error.response.status == 200 and error.code not in _PERMANENT_CODES)
    return not isinstance(error, OSError)


def get_client() -> S3Client:
    """Return the client for the current environment variables."""
    return _get_cached_client(frozenset(read_environment().items()))


@functools.cache
def _get_cached_client(environment: frozenset[tuple[str, str]]) -> S3Client:
    return S3Client(dict(environment))


# A forked worker must not reuse its parent's sockets.
os.register_at_fork(after_in_child=_get_cached_client.cache_clear)


def _create_pool_manager(config: S3Config) -> urllib3.PoolManager:
    """Create the SDK's connection pool. Raise `InputError` if the endpoint uses TLS and the CA bundle is invalid."""
    tls_context = create_tls_context()
    try:
        if config.endpoint.scheme == "https":
            tls_context.load_verify_locations(config.ca_bundle)
    except OSError as error:
        raise InputError(
            f"cannot load PEM certificates from the CA bundle {config.ca_bundle} (AWS_CA_BUNDLE): {error.strerror}"
        ) from None
    options: dict[str, Any] = {"timeout": _REQUEST_TIMEOUT, "maxsize": 16, "retries": False, "ssl_context": tls_context}
    if not config.proxy:
        return _S3PoolManager(**options)
    headers = urllib3.make_headers(proxy_basic_auth=config.proxy.auth and unquote(config.proxy.auth))
    return _S3ProxyManager(config.proxy._replace(auth=None).url, proxy_headers=headers, **options)


class _S3PoolManager(urllib3.PoolManager):
    """Adds `If-None-Match` to uploads, and detects failed responses that the SDK would accept."""

    def urlopen(self, method: str, url: str, *arguments: Any, **options: Any) -> urllib3.BaseHTTPResponse:
        is_multipart = "uploadId=" in url
        # An object is created by a plain PUT, or by the POST that completes a multipart upload.
        if if_none_match.get() and method == ("POST" if is_multipart else "PUT"):
            options["headers"]["If-None-Match"] = "*"
        try:
            response = super().urlopen(method, url, *arguments, **options)
        except urllib3.exceptions.SSLError as error:
            if isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
                raise InputError(
                    f"the store's SSL certificate is not trusted: {cause.verify_message}. "
                    "Check the endpoint's host name, or set AWS_CA_BUNDLE to the certificate of its CA"
                ) from None
            raise
        # A response that is truncated within its headers would be read as an empty object.
        if response.status == 200 and response.length_remaining is None and not response.chunked:
            raise urllib3.exceptions.ProtocolError("the response has no Content-Length, and is not chunked")
        if method == "DELETE" and is_multipart:
            response.status = 204  # the SDK would raise a failed abort instead of the error that caused the abort
        elif response.status == 200 and options["preload_content"]:  # only an object's content is not preloaded
            _validate_response_body(
                response, expects_xml=method in ("GET", "POST") or "x-amz-copy-source" in options["headers"]
            )
        return response


class _S3ProxyManager(_S3PoolManager, urllib3.ProxyManager):
    """Sends requests through a proxy, and reports failed proxy authentication as `InputError`."""

    def urlopen(self, method: str, url: str, *arguments: Any, **options: Any) -> urllib3.BaseHTTPResponse:
        try:
            response = super().urlopen(method, url, *arguments, **options)
            if response.status != 407:
                return response
        except urllib3.exceptions.ProxyError as error:
            if "Tunnel connection failed: 407" not in str(error):  # http.client gives the status only as text
                raise
        raise InputError(
            "proxy authentication failed (status 407): check the user and password in HTTP_PROXY or "
            "HTTPS_PROXY, or add the store to NO_PROXY"
        )


def _validate_response_body(response: urllib3.BaseHTTPResponse, expects_xml: bool) -> None:
    """Raise an error if the body reports a failure. S3 sends status 200 before a copy or multipart upload finishes."""
    match = _XML_ROOT_PATTERN.match(response.data)
    root_tag = match[1] if match else b""
    if root_tag == b"Error":
        raise S3Error.fromxml(response)
    if expects_xml and not root_tag.endswith((b"Result", b"LocationConstraint")):
        raise InvalidResponseError(response.status, response.headers.get("Content-Type"), None)
