# SPDX-License-Identifier: GPL-2.0-or-later
"""Typing at HMP."""

import socket

PROMPT = "(qemu) "


class Terminal:
    """An interactive monitor, with its line editor."""

    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(path)
        self.read()

    def read(self, prompts: int = 1) -> str:
        data = b""
        while data.count(PROMPT.encode()) < prompts:
            received = self.socket.recv(65536)
            assert received, "the monitor closed"
            data += received
        # The echo redraws the line after each byte, also within a character.
        return data.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys: str, prompts: int = 1) -> str:
        """Return what follows the echo of the first line."""
        self.socket.sendall(keys.encode() + b"\n")
        return self.read(prompts).split("\n", 1)[1].removesuffix(PROMPT)
