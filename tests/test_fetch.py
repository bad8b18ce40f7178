# SPDX-License-Identifier: GPL-2.0-or-later
"""Fetching QEMU's own release, from a server on loopback."""

import functools
import hashlib
import os
import subprocess
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from rig.paths import ROOT

RELEASE = b"what the server has"
DIGEST = hashlib.sha256(RELEASE).hexdigest()


@pytest.fixture
def fetch(tmp_path):
    (tmp_path / "release.tar.xz").write_bytes(RELEASE)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def run(name, digest):
            release = {
                "QEMU_RELEASE_URL": f"http://127.0.0.1:{server.server_port}/{name}",
                "QEMU_RELEASE_SHA256": digest,
                "no_proxy": "127.0.0.1",
            }
            argv = [ROOT / "scripts/fetch-qemu", tmp_path / "download"]
            return subprocess.run(argv, env=os.environ | release, capture_output=True, text=True)

        yield run
        server.shutdown()


def test_release_with_the_right_digest_is_taken(fetch):
    assert Path(fetch("release.tar.xz", DIGEST).stdout.strip()).read_bytes() == RELEASE


@pytest.mark.parametrize(
    ("name", "digest", "cause"), [("release.tar.xz", "0" * 64, "SHA-256"), ("none", DIGEST, "404")]
)
def test_failed_download_is_not_taken_the_next_time(fetch, name, digest, cause):
    for _ in range(2):
        result = fetch(name, digest)
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr
        assert "--qemu-source" in result.stderr
