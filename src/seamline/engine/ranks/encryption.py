"""Encrypts a connection between hosts, in the manner of TLS 1.3's records.

TLS itself would not do: a rank takes over a connection that its host has opened, and a TLS session cannot move to
another process. This one's state is plain data. `cluster/handshake.py` makes its keys.

A record is a length, and then that many bytes of ChaCha20-Poly1305. Each direction has a key of its own, and a
record's number is its nonce. So a record that is changed, dropped, repeated, reordered or sent back does not open.
"""

import errno
import struct
from dataclasses import dataclass, field

_LENGTH = struct.Struct("<H")
_TAG_BYTES, _NONCE_BYTES = 16, 12
_MOST_PLAIN_BYTES = 0xFFFF - _TAG_BYTES


@dataclass
class CipherState:
    """One end's state. Only one process may go on from it, or a nonce would be used twice."""

    send_key: bytes = field(repr=False)
    receive_key: bytes = field(repr=False)
    sent: int = 0  # records
    received: int = 0


class EncryptedRecords:
    def __init__(self, session: CipherState) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305  # one host does without it

        self.session = session
        self._sending, self._receiving = ChaCha20Poly1305(session.send_key), ChaCha20Poly1305(session.receive_key)
        self._incoming = bytearray()

    def seal(self, plain: bytes) -> bytearray:
        records = bytearray()
        for start in range(0, len(plain), _MOST_PLAIN_BYTES):
            nonce = self.session.sent.to_bytes(_NONCE_BYTES)
            sealed = self._sending.encrypt(nonce, plain[start : start + _MOST_PLAIN_BYTES], None)
            records += _LENGTH.pack(len(sealed)) + sealed
            self.session.sent += 1
        return records

    def open(self, arrived: bytes) -> bytes:
        """The contents of the records which these bytes complete. Raises OSError if one is not what was sent."""
        from cryptography.exceptions import InvalidTag

        self._incoming += arrived
        plain = b""
        while self.missing_bytes <= 0:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            nonce = self.session.received.to_bytes(_NONCE_BYTES)
            try:
                plain += self._receiving.decrypt(nonce, bytes(self._incoming[_LENGTH.size : end]), None)
            except InvalidTag:
                raise OSError(errno.EBADMSG, "a message was changed on its way") from None
            del self._incoming[:end]
            self.session.received += 1
        return plain

    @property
    def missing_bytes(self) -> int:
        """Of the next record, or of its length."""
        length: int = _LENGTH.unpack_from(self._incoming)[0] if len(self._incoming) >= _LENGTH.size else 0
        return _LENGTH.size + length - len(self._incoming)
