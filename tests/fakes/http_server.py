"""An HTTP server on the loopback interface, whose responses a test callback produces."""

import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RequestHandler(BaseHTTPRequestHandler):
    """The `request` argument of a `serve_http` callback."""

    def read_json_body(self):
        return json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")

    def send_reply(self, status, content, length=None):
        """Send `content` as bytes or JSON. `length` overrides Content-Length, to simulate a truncated body."""
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", length or len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serve_http(handle_request, certificate=None):
    """Yield the base URL of a server that calls `handle_request(request)`. With `certificate`, serve HTTPS."""
    method_names = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT")
    methods = {f"do_{name}": lambda request: handle_request(request) for name in method_names}
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (RequestHandler,), methods)) as server:
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
