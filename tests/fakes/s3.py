"""An in-memory S3 bucket, for keys that Amazon S3 supports and MinIO does not: `a` with `a/b`, and `a//b`."""

import hashlib
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

from tests.fakes.http_server import serve_http


def _get_etag(content):
    return hashlib.md5(content).hexdigest()


def _format_listing(objects, prefix, delimiter):
    entries = {}
    for key, content in sorted(objects.items()):
        if not key.startswith(prefix):
            continue
        name, separator, _ = key.removeprefix(prefix).partition(delimiter or "\0")
        if separator:
            entries[f"{name}/"] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
        else:
            fields = f"<Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{_get_etag(content)}</ETag>"
            entries[name] = f"<Contents>{fields}</Contents>"
    return f"<ListBucketResult><Name>bucket</Name>{''.join(entries.values())}</ListBucketResult>".encode()


@contextmanager
def run_fake_s3(objects):
    """Yield the endpoint of a bucket whose keys and contents are the dictionary `objects`."""

    def get_key(path):
        return unquote(path).removeprefix("/").partition("/")[2]

    def create_response(handler):
        """Return the status, the body and the ETag."""
        path, _, query_text = handler.path.partition("?")
        key, query = get_key(path), dict(parse_qsl(query_text))
        if not key:
            return 200, _format_listing(objects.copy(), query.get("prefix", ""), query.get("delimiter")), ""
        if handler.command == "DELETE":
            objects.pop(key, None)
            return 204, b"", ""
        if source := handler.headers.get("x-amz-copy-source"):
            objects[key] = objects[get_key(source)]
            return 200, f"<CopyObjectResult><ETag>{_get_etag(objects[key])}</ETag></CopyObjectResult>".encode(), ""
        if handler.command == "PUT":
            objects[key] = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
            return 200, b"", _get_etag(objects[key])
        if key not in objects:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>", ""
        return 200, objects[key], _get_etag(objects[key])

    def handle_request(handler):
        status, body, etag = create_response(handler)
        handler.send_response(status)
        for name, value in {"Content-Type": "application/xml", "Content-Length": len(body), "ETag": etag}.items():
            handler.send_header(name, value)
        handler.end_headers()
        if handler.command != "HEAD":
            handler.wfile.write(body)

    with serve_http(handle_request) as url:
        yield url
