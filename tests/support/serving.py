"""A folder served over HTTP on loopback."""

import contextlib
import functools
import http.server
import os
import re
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    """Python's own, with ranges. The server's `sent` lists the name and bytes of each file."""

    def log_message(self, *arguments):
        pass

    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(403)

    def do_GET(self):
        path = self.translate_path(self.path)
        if not os.path.isfile(path):
            return super().do_GET()
        with open(path, "rb") as file:
            data = file.read()
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        is_part = asked and self.server.has_ranges
        data = data[int(asked[1]) : int(asked[2]) + 1] if is_part else data
        self.server.sent.append((os.path.basename(path), len(data)))
        self.send_response(206 if is_part else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serve(folder, *, has_ranges=True, lists=False):
    handler = functools.partial(Handler, directory=str(folder))
    with Server(("127.0.0.1", 0), handler) as server:
        server.sent, server.has_ranges, server.lists = [], has_ranges, lists
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
