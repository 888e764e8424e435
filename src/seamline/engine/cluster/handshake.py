"""How the two ends of a connection prove that they know the cluster's key, and get the keys of their records.

    caller  ->  greeting: a new X25519 public key
    host 0  ->  greeting: a new X25519 public key
    caller  ->  its proof
    host 0  ->  its proof, or nothing if the caller's is wrong

Both proofs and both record keys come out of one HKDF, over the cluster's key, the X25519 secret and the two public
keys. So they are worthless on any other connection, and recorded traffic stays closed even if the key is learnt later.
The caller proves first, so that merely connecting to host 0 gives nothing against which to try guesses.
"""

import hashlib
import hmac
import os
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from seamline.engine.ranks.encryption import CipherState

GREETING = b"seamline 1"  # the number is the handshake's. Seamline's own version is compared after it
MOST_HANDSHAKE_BYTES = 64  # in one message
_KEY_BYTES = 32


def stretch(cluster_key: str) -> bytes:
    """People may choose a key that can be guessed. scrypt makes each guess cost 32 MiB and a tenth of a second."""
    salt = b"seamline cluster key"
    return hashlib.scrypt(os.fsencode(cluster_key), salt=salt, n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=_KEY_BYTES)


@dataclass(frozen=True)
class Proofs:
    ours: bytes = field(repr=False)
    theirs: bytes = field(repr=False)
    session: CipherState

    def accept(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self.theirs)


class Handshake:
    def __init__(self, stretched_key: bytes, *, calling: bool) -> None:
        self._key, self._calling = stretched_key, calling
        self._private = X25519PrivateKey.generate()
        self.greeting = GREETING + self._private.public_key().public_bytes_raw()

    def proofs(self, their_greeting: bytes) -> Proofs:
        """Raises ValueError if that is no greeting."""
        if not their_greeting.startswith(GREETING):
            raise ValueError("no greeting")
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(their_greeting.removeprefix(GREETING)))
        output = self.greeting + their_greeting if self._calling else their_greeting + self.greeting
        derived = HKDF(SHA256(), 4 * _KEY_BYTES, salt=self._key, info=output).derive(shared)
        caller_proof, host_proof, caller_key, host_key = (
            derived[start : start + _KEY_BYTES] for start in range(0, len(derived), _KEY_BYTES)
        )
        if self._calling:
            return Proofs(caller_proof, host_proof, CipherState(send_key=caller_key, receive_key=host_key))
        return Proofs(host_proof, caller_proof, CipherState(send_key=host_key, receive_key=caller_key))
