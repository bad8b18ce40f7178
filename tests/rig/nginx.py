# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's nginx, serving one folder on loopback."""

import os
import shutil
import socket
import subprocess
import urllib.parse
from collections.abc import Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from rig.place import Place, Process
from rig.wait import wait_until

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    log_format rig "$connection $status $body_bytes_sent $request_uri";
    access_log access.log rig;
    sendfile on;
    server {{
        listen 127.0.0.1:{port};
        root "{root}";
        location = /ping {{ access_log off; return 204; }}
        {more}
    }}
}}
"""


class Request(NamedTuple):
    connection: int
    status: int
    size: int
    uri: str


def reserve_port() -> socket.socket:
    """A port that refuses connections, and that only a server with SO_REUSEADDR can take."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


class Nginx:
    """Starts at once.  It keeps its ports through restarts, and its files in `root`/nginx."""

    def __init__(self, root: Path, wrapper: Sequence[str] = ()) -> None:
        self._wrapper = wrapper
        self.root = root
        self.folder = root / "nginx"
        self.folder.mkdir()
        self._holders = reserve_port(), reserve_port()
        self.port, self.tls_port = (int(holder.getsockname()[1]) for holder in self._holders)
        self._process: Process | None = None
        self.start()

    def __enter__(self) -> "Nginx":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        for holder in self._holders:
            holder.close()

    def url(self, path: Path, *, tls: bool = False) -> str:
        site = f"https://127.0.0.1:{self.tls_port}" if tls else f"http://127.0.0.1:{self.port}"
        return f"{site}/{urllib.parse.quote(str(path.relative_to(self.root)))}"

    def _ping(self) -> bool:
        assert self._process and self._process.poll() is None, self._output.read_text()
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", "/ping")
            return bool(connection.getresponse().status)
        except ConnectionRefusedError:
            return False
        finally:
            connection.close()

    def start(self, more: str = "") -> None:
        """Start anew, with `more` directives for the server."""
        self.kill()
        config = self.folder / "nginx.conf"
        config.write_text(_CONFIG.format(port=self.port, root=self.root, more=more))
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "nginx is missing; run 'make setup'"
        self._output = self.folder / "output"
        argv = [program, "-p", str(self.folder), "-c", str(config), "-e", "stderr"]
        self._process = Place().spawn([*self._wrapper, *argv], self._output)
        wait_until(self._ping, "nginx to start", interval=0.005)

    def start_tls(self, more: str = "", name: str = "IP:127.0.0.1") -> Path:
        """Also serve HTTPS, under a new self-signed certificate for `name`; returns its file."""
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-nodes", "-subj", "/CN=rig", "-days", "2"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
                *("-addext", f"subjectAltName={name}", "-keyout", "key.pem", "-out", "cert.pem"),
            ],
            cwd=self.folder,
            capture_output=True,
            check=True,
        )
        self.start(
            f"listen 127.0.0.1:{self.tls_port} ssl;"
            f"ssl_certificate cert.pem; ssl_certificate_key key.pem; {more}"
        )
        return self.folder / "cert.pem"

    def kill(self) -> None:
        if process := self._process:
            process.kill()
            wait_until(lambda: process.poll() is not None, "nginx to exit", interval=0.005)
            self._process = None

    def requests(self) -> list[Request]:
        """Those that have been answered since the last call."""
        # It has one thread, so what it answered earlier is logged once it answers this.
        assert self._ping()
        with (self.folder / "access.log").open("r+") as log:
            lines = log.read().splitlines()
            log.truncate(0)
        return [Request(int(a), int(b), int(c), uri) for a, b, c, uri in map(str.split, lines)]

    def bytes_sent(self) -> int:
        """What requests() sums up to."""
        return sum(request.size for request in self.requests())
