"""The zip archive that `torch.save` writes: its checksums, and where its tensors lie."""

import struct
import sys
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.weights.files.disk import File, extent, on_disk

_CHUNK = 1 << 19


class NotInPlace(Exception):
    """A tensor is not simply a run of the file's bytes."""


class Archive:
    """An archive whose checksums have been verified.

    Its ValueErrors give the cause alone, with no file name.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        with file.opened() as stream, zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
            by_name = {member.filename.rpartition("/")[2]: member for member in members}
            if "constants.pkl" in by_name:
                raise Refusal(
                    "it is a TorchScript archive, which holds code. If you trust it, pass "
                    "torch.jit.load of it."
                )
            if "data.pkl" not in by_name:
                raise Refusal("it is a zip archive, but not one that torch.save wrote.")
            starts = [_start(stream, member) for member in members]
            self._members = dict(zip(starts, members, strict=True))
            self.is_in_place = all(m.compress_type == zipfile.ZIP_STORED for m in members)
            # torch can be told to write no checksums, and then writes zeros.
            has_checksums = any(member.CRC for member in members)
            if has_checksums and not self.is_in_place and (name := archive.testzip()):
                raise _damaged(name)
            if self.is_in_place and "byteorder" in by_name:
                stream.seek(_start(stream, by_name["byteorder"]))
                order = stream.read(by_name["byteorder"].file_size)
            else:
                order = b"little"
        if has_checksums and self.is_in_place:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(self._check, self._members))
        self.is_in_place &= order == sys.byteorder.encode()

    def located(self, layout: Tensor) -> Tensor:
        """A deferred tensor with the values of `layout`, which torch loaded to the meta device."""
        is_plain = type(layout) in (Tensor, torch.nn.Parameter) and layout.layout == torch.strided
        if not is_plain or layout.is_quantized or layout.is_neg() or layout.is_conj():
            raise NotInPlace
        storage = layout.untyped_storage()
        start: int = getattr(storage, "_checkpoint_offset", None) or -1
        member, size = self._members.get(start), layout.element_size()
        # torch works out these offsets, and is wrong if another tool has packed the archive again.
        if member is None or member.file_size != storage.nbytes():
            raise NotInPlace
        first = int(layout.storage_offset())
        if (first + extent(layout.shape, layout.stride())) * size > member.file_size:
            raise NotInPlace
        return on_disk(self._file, start + first * size, layout).requires_grad_(
            layout.requires_grad
        )

    def _check(self, start: int) -> None:
        member, checksum = self._members[start], 0
        chunk = memoryview(bytearray(min(_CHUNK, member.file_size)))
        with self._file.opened() as stream:
            stream.seek(start)
            for left in range(member.file_size, 0, -_CHUNK):
                count = stream.readinto(chunk[:left])  # type: ignore[attr-defined]
                checksum = zlib.crc32(chunk[:count], checksum)
        if checksum != member.CRC:
            raise _damaged(member.filename)


def _start(stream: BinaryIO, member: zipfile.ZipInfo) -> int:
    """The file offset of a member's data: after a 30-byte header, its name and some padding."""
    stream.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", stream.read(4))))


def _damaged(name: str) -> Refusal:
    return Refusal(f"it is damaged: the checksum of {name!r} fails. Fetch or save it again.")
