import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

WEIGHTS = b"weights"


class HubHandler(BaseHTTPRequestHandler):
    """Serves WEIGHTS at every path over HTTP/1.0, so that each request opens a connection."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(WEIGHTS)))
        self.send_header("ETag", "a" * 40)
        self.send_header("X-Repo-Commit", "b" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(WEIGHTS)


@pytest.mark.slow
def test_download_succeeds_with_hub_timeouts_of_years(tmp_path, monkeypatch):
    script = (
        "import adapters_lib.runner.storage, huggingface_hub;"
        "huggingface_hub.hf_hub_download('owner/model', 'model.bin', local_dir='.')"
    )
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**9))
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(10**9))
        Thread(target=server.serve_forever).start()
        try:
            subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
        finally:
            server.shutdown()
    assert (tmp_path / "model.bin").read_bytes() == WEIGHTS
