"""Encrypts a connection between hosts, in the manner of TLS 1.3's records.

TLS itself would not do: a rank takes over a connection that its host has opened, and a TLS session cannot move to
another process. Here the state is plain data. `cluster/handshake.py` makes its keys.

A record is a length, and then that many bytes of ChaCha20-Poly1305. Each direction has a key of its own, and a
record's number is its nonce. So a record that is changed, dropped, repeated, reordered or sent back fails to decrypt.
"""

import errno
import struct
from dataclasses import dataclass, field

_HEADER = struct.Struct("<H")  # the ciphertext's length
_TAG_BYTES = 16
_NONCE_BYTES = 12
_MAX_PLAINTEXT_BYTES = 0xFFFF - _TAG_BYTES


@dataclass
class CipherState:
    """One end's state. Only one process may go on from it, or a nonce would be used twice."""

    send_key: bytes = field(repr=False)
    receive_key: bytes = field(repr=False)
    records_sent: int = 0
    records_received: int = 0


class EncryptedRecords:
    """Turns one end's outgoing bytes into records, and the incoming records into bytes."""

    def __init__(self, state: CipherState) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305  # a single host does without it

        self.state = state
        self._send_cipher = ChaCha20Poly1305(state.send_key)
        self._receive_cipher = ChaCha20Poly1305(state.receive_key)
        self._incoming = bytearray()

    def encrypt(self, plaintext: bytes) -> bytearray:
        records = bytearray()
        for start in range(0, len(plaintext), _MAX_PLAINTEXT_BYTES):
            nonce = self.state.records_sent.to_bytes(_NONCE_BYTES)
            ciphertext = self._send_cipher.encrypt(nonce, plaintext[start : start + _MAX_PLAINTEXT_BYTES], None)
            records += _HEADER.pack(len(ciphertext)) + ciphertext
            self.state.records_sent += 1
        return records

    def decrypt(self, received: bytes) -> bytes:
        """The contents of the records which these bytes complete. Raises OSError if one is not what was sent."""
        from cryptography.exceptions import InvalidTag

        self._incoming += received
        plaintext = b""
        while self.missing_bytes <= 0:
            record_end = self._record_end()
            ciphertext = bytes(self._incoming[_HEADER.size : record_end])
            nonce = self.state.records_received.to_bytes(_NONCE_BYTES)
            try:
                plaintext += self._receive_cipher.decrypt(nonce, ciphertext, None)
            except InvalidTag:
                raise OSError(errno.EBADMSG, "a message was changed on its way") from None
            del self._incoming[:record_end]
            self.state.records_received += 1
        return plaintext

    @property
    def missing_bytes(self) -> int:
        """How many more bytes complete the next record, or its header if that has yet to arrive."""
        return self._record_end() - len(self._incoming)

    def _record_end(self) -> int:
        if len(self._incoming) < _HEADER.size:
            return _HEADER.size
        length: int = _HEADER.unpack_from(self._incoming)[0]
        return _HEADER.size + length
