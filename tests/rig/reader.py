# SPDX-License-Identifier: GPL-2.0-or-later
"""A reader of stores that knows only docs/store-format.md, and shares no code with QEMU."""

import ctypes
import ctypes.util
import functools
import hashlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lz4.block  # type: ignore[import-untyped]
import xxhash
import zstandard

BLOCK = 4096
CHUNK_MAX = 65535
ORDINALS = 32768
FANOUT = 64
ZEROS, BACKING = 0, 1
TAKEN, COMMITTED, DROPPED = 1, 2, 3
RAW, LZ4, ZSTD, DELTA = 1, 2, 3, 4


class Damaged(Exception):
    pass


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Damaged(what)


def _intact(record: bytes) -> bool:
    return xxhash.xxh3_64_intdigest(record[:-8]).to_bytes(8, "little") == record[-8:]


class _Hash(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


# Python's xxhash takes no secret.
_hash = ctypes.CDLL("libxxhash.so.0").XXH3_128bits_withSecret
_hash.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
_hash.restype = _Hash

_sodium = ctypes.CDLL(ctypes.util.find_library("sodium"))
_sodium.sodium_init()
_u64 = ctypes.c_uint64
_ARGON2ID = 2


def _argon2id(passphrase: bytes, salt: bytes, passes: int, kib: int) -> bytes:
    key = ctypes.create_string_buffer(32)
    text, cost = (passphrase, _u64(len(passphrase))), (_u64(passes), _u64(kib * 1024))
    _require(_sodium.crypto_pwhash(key, _u64(32), *text, salt, *cost, _ARGON2ID) == 0, "cost")
    return key.raw


def _decrypt(key: bytes, nonce: bytes, sealed: bytes, associated: bytes, what: str) -> bytes:
    plain = ctypes.create_string_buffer(len(sealed))
    inputs = sealed, _u64(len(sealed)), associated, _u64(len(associated)), nonce, key
    failed = _sodium.crypto_aead_xchacha20poly1305_ietf_decrypt(plain, None, None, *inputs)
    _require(not failed, what)
    return plain.raw[:-16]


def _siphash(key: bytes, data: bytes, size: int = 8) -> bytes:
    function = {8: _sodium.crypto_shorthash_siphash24, 16: _sodium.crypto_shorthash_siphashx24}
    digest = ctypes.create_string_buffer(size)
    function[size](digest, data, _u64(len(data)), key[:16])
    return digest.raw


class Slot(NamedTuple):
    type: int
    flags: int
    uid: int
    id: int
    parent: int
    label_hash: int
    manifest: int
    stored_bytes: int
    write_us: int


class SegmentHeader(NamedTuple):
    number: int
    entries: int
    durable: int
    nonce: int
    slots: int


class Entry(NamedTuple):
    hash: bytes
    offset: int
    size: int
    encoding: int
    depth: int
    base: int


class Map(NamedTuple):
    size: int
    root: int
    zeros: int
    duplicates: int
    deltas: int
    whole: int


class Manifest(NamedTuple):
    label: str
    maps: dict[str, Map]
    id: int
    parent: int
    time_us: int
    guest_ns: int
    pause_us: int
    dirty_pages: int
    dirty_blocks: int
    instructions: int


class Store:
    """A store that does not change meanwhile.  `touched` lists the chunks as they are read."""

    def __init__(self, folder: Path, passphrase: bytes | None = None) -> None:
        self.folder = folder
        self.touched: list[int] = []
        self._files: dict[str, bytes] = {}
        copies = self._file("header")[:216], self._file("header")[216:]
        header = copies[not _intact(copies[0])]
        magic, version = struct.unpack_from("<8sQ", header)
        _require(_intact(header) and magic == b"QEMU-CP\n" and version in (1, 2), "header")
        self.encrypted = version == 2
        self._secret = header[16:208]
        if self.encrypted:
            assert passphrase is not None, f"{folder} is encrypted"
            salt, passes, kib, sealed = struct.unpack_from("<16sII48s", header, 16)
            stretched = _argon2id(passphrase, salt, passes, kib)
            self._master = _decrypt(stretched, bytes(24), sealed, b"", "passphrase")
            self._secret = b"".join(self.key(f"store/secret{n}") for n in range(6))

    def key(self, purpose: str) -> bytes:
        return hashlib.blake2b(purpose.encode(), digest_size=32, key=self._master).digest()

    def _check(self, purpose: str, data: bytes) -> bytes:
        if self.encrypted:
            return _siphash(self.key(purpose), data)
        return xxhash.xxh3_64_intdigest(data).to_bytes(8, "little")

    def _file(self, name: str) -> bytes:
        if name not in self._files:
            self._files[name] = (self.folder / name).read_bytes()
        return self._files[name]

    def slots(self) -> dict[int, Slot]:
        found = {}
        for id, (record,) in enumerate(struct.iter_unpack("64s", self._file("catalog"))):
            if any(record):
                found[id] = Slot(*struct.unpack("<HHIQqQQQQ8x", record))
                intact = self._check("store/slots", record[:56]) == record[56:]
                _require(intact and found[id].id == id, f"slot {id}")
        return found

    def ids(self) -> list[int]:
        return [id for id, slot in self.slots().items() if slot.type == COMMITTED]

    def find(self, label: str) -> int | None:
        wanted = int.from_bytes(self._check("store/labels", label.encode()), "little")
        given = [slot for slot in self.slots().values() if slot.label_hash == wanted]
        return given[-1].id if given and given[-1].type == COMMITTED else None

    def _segment(self, number: int) -> bytes:
        return self._file(f"segments/{number:08x}")

    def segment_header(self, number: int) -> SegmentHeader:
        record = self._segment(number)[:64]
        header = SegmentHeader(*struct.unpack("<8x3I12xQQ16x", record))
        sound = _intact(record) and record.startswith(b"QCP-SEG\n") and header.number == number
        _require(sound, f"segment {number}")
        return header

    def entry(self, ref: int) -> Entry:
        number, ordinal = divmod(ref, ORDINALS)
        _require(ordinal < self.segment_header(number).entries, f"chunk {ref} is missing")
        return Entry(*struct.unpack_from("<16sIHBBQ", self._segment(number), 64 + 32 * ordinal))

    def chunk(self, ref: int) -> bytes:
        entry = self.entry(ref)
        self.touched.append(ref)
        data = self._segment(ref // ORDINALS)[entry.offset : entry.offset + entry.size]
        depth = self.entry(entry.base).depth + 1 if entry.encoding == DELTA else 0
        _require(entry.depth == depth and RAW <= entry.encoding <= DELTA, f"entry {ref}")
        if self.encrypted:
            place = struct.pack("<QQBB", ref, entry.base, entry.encoding, entry.depth)
            nonce = entry.hash + data[:8]
            data = _decrypt(self.key("store/chunks"), nonce, data[8:], place, f"chunk {ref}")
        if entry.encoding == LZ4:
            data = lz4.block.decompress(data, uncompressed_size=CHUNK_MAX)
        elif entry.encoding == ZSTD:
            data = zstandard.ZstdDecompressor().decompress(data, CHUNK_MAX)
        elif entry.encoding == DELTA:
            base = self.chunk(entry.base)
            prefix = zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT)
            data = zstandard.ZstdDecompressor(prefix).decompress(data, CHUNK_MAX)
        digest = _hash(data, len(data), self._secret, len(self._secret))
        hash = struct.pack("<QQ", digest.low, digest.high)
        if self.encrypted:
            hash = _siphash(self.key("store/hashes"), hash, 16)
        _require(hash == entry.hash, f"chunk {ref}")
        return data

    def manifest(self, id: int) -> Manifest:
        data = self.chunk(self.slots()[id].manifest)
        version, label_size, count, *fields = struct.unpack_from("<IHHQq6Q", data)
        at = 72 + label_size
        manifest = Manifest(data[72:at].decode(), {}, *fields)
        for _ in range(count):
            *fields, name_size = struct.unpack_from("<6QH", data, at)
            at += 50 + name_size
            manifest.maps[data[at - name_size : at].decode()] = Map(*fields)
        _require(version == 1 and manifest.id == id and at == len(data), f"manifest {id}")
        return manifest

    def _node(self, ref: int) -> list[int]:
        refs = [0]
        value = shift = 0
        for byte in self.chunk(ref):
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                refs.append(refs[-1] + (-(value + 1) // 2 if value % 2 else value // 2))
                value = shift = 0
        _require(len(refs) == 1 + FANOUT and not shift, f"node {ref}")
        return refs[1:]

    def refs(self, map: Map) -> Iterator[int]:
        """One for each block."""

        def walk(ref: int, span: int, count: int) -> Iterator[int]:
            if span == 1 or ref in (ZEROS, BACKING):
                yield from [ref] * count
                return
            span //= FANOUT
            for first, child in zip(range(0, count, span), self._node(ref), strict=False):
                yield from walk(child, span, min(span, count - first))

        blocks = -(-map.size // BLOCK)
        span = FANOUT
        while span < blocks:
            span *= FANOUT
        return walk(map.root, span, blocks)

    def read(self, id: int, name: str, backing: bytes | None = None) -> bytes:
        """A map's bytes.  `backing` is what a guest reads from the image under a disk."""
        map = self.manifest(id).maps[name]
        blocks = []
        for index, ref in enumerate(self.refs(map)):
            if ref == BACKING:
                assert backing is not None, f"{name} needs its backing image"
                blocks.append(backing[index * BLOCK : (index + 1) * BLOCK].ljust(BLOCK, b"\0"))
            else:
                blocks.append(bytes(BLOCK) if ref == ZEROS else self.chunk(ref))
            _require(len(blocks[-1]) == BLOCK, f"chunk {ref} is no block")
        return b"".join(blocks)[: map.size]

    def machine(self, id: int) -> Any:
        return json.loads(self.read(id, "machine"))

    def memory(self, id: int) -> dict[int, bytes]:
        """Guest-physical address -> the bytes from there on."""
        block = functools.cache(lambda name: self.read(id, f"ram/{name}"))
        return {
            part["address"]: block(part["block"])[part["offset"] : part["offset"] + part["size"]]
            for part in self.machine(id)["memory"]
        }

    def live(self) -> tuple[int, set[int]]:
        """The limit, and the references below it that are live."""
        data = self._file("live")
        limit, count = struct.unpack_from("<8xII", data)
        _require(_intact(data) and len(data) == 24 + count * 4104, "live")
        return limit, {
            number * ORDINALS + ordinal
            for number, bits in struct.iter_unpack("<Q4096s", data[16:-8])
            for ordinal in range(ORDINALS)
            if bits[ordinal // 8] >> ordinal % 8 & 1
        }


def backing_digest(image: bytes) -> str:
    digest = xxhash.xxh3_128()
    for at in range(0, len(image), BLOCK):
        if any(block := image[at : at + BLOCK]):
            digest.update(struct.pack("<Q", at) + block)
    return digest.hexdigest()
