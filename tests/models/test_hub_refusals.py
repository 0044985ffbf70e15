"""The Hub here is the test's own server, on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

PROGRAM = """
from potluck import Error
from potluck.models.pretrained import load_config
for name in ("owner/gated", "owner/private"):
    try:
        load_config(name)
    except Error as error:
        print(error)
"""


class Refusing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()


@pytest.mark.slow
def test_a_gated_or_private_model_says_to_log_in(tmp_path):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))}
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        own |= {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            done = subprocess.run(
                [sys.executable, "-c", PROGRAM], env=kept | own, capture_output=True, text=True
            )
        finally:
            server.shutdown()
    gated, private = done.stdout.splitlines()
    assert "is a gated model" in gated and "If it is private" in private
    assert all('log in with "hf auth login"' in line for line in (gated, private))
