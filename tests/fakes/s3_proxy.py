"""An HTTP proxy in front of a real S3 server, which injects S3 faults into selected responses."""

import hashlib
import http.client
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.fakes.http_server import serve_http


@dataclass
class S3Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/xml"})


@dataclass
class S3Request:
    method: str
    target: str
    headers: dict
    body: bytes
    upstream: str

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def operation(self):
        """The S3 API operation name for an upload or a copy, and the HTTP method for any other request."""
        query = parse_qs(urlsplit(self.target).query, keep_blank_values=True)
        if self.method == "POST":
            return "CreateMultipartUpload" if "uploads" in query else "CompleteMultipartUpload"
        if self.method != "PUT":
            return self.method
        if "uploadId" in query:
            return "UploadPart"
        return "CopyObject" if "x-amz-copy-source" in self.headers else "PutObject"

    @property
    def creates_object(self):
        return self.operation in ("PutObject", "CopyObject", "CompleteMultipartUpload")

    def forward(self):
        """Return the real server's response. The Host header is kept, since the signature covers it."""
        connection = http.client.HTTPConnection(self.upstream, timeout=60)
        try:
            target = urlsplit(self.target)._replace(scheme="", netloc="").geturl()
            connection.request(self.method, target, self.body, self.headers)
            response = connection.getresponse()
            return S3Response(response.status, response.read(), dict(response.getheaders()))
        finally:
            connection.close()


def create_error_response(code, status=200):
    """Return an S3 error document. S3 uses status 200 when a copy or multipart upload fails after it has begun."""
    body = f'<?xml version="1.0" encoding="UTF-8"?>\n  \n<Error><Code>{code}</Code><Message>Injected</Message></Error>'
    return S3Response(status, body.encode())


def create_success_response(request):
    """Return a response that acknowledges the write `request` without storing anything."""
    etag = f'"{hashlib.md5(request.body).hexdigest()}"'
    if request.operation == "PutObject":
        return S3Response(200, headers={"ETag": etag})
    root_tag = f"{request.operation}Result"
    return S3Response(200, f"<{root_tag}><ETag>{etag}</ETag></{root_tag}>".encode())


@contextmanager
def run_s3_proxy(intercept):
    """Yield the URL of a proxy for AWS_ENDPOINT_URL. A request is forwarded unless `intercept` returns a response."""
    upstream = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc

    def handle_request(handler):
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = S3Request(handler.command, handler.path, headers, body, upstream)
        response = intercept(request) or request.forward()
        handler.send_response_only(response.status)
        response_headers = {name.lower(): value for name, value in response.headers.items()}
        response_headers.pop("transfer-encoding", None)
        for name, value in ({"content-length": len(response.body)} | response_headers).items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(response.body)

    with serve_http(handle_request) as url:
        yield url
