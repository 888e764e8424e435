"""Keeps strangers out of torch.distributed's store and of Gloo's groups, neither of which asks who connects.

Both guards rest on a secret that host 0 draws at each start, and tells only to hosts that know the cluster's key.
"""

import hmac
import os
from datetime import timedelta
from typing import Any

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from torch._C._distributed_c10d import Store

from seamline.errors import EngineError

_NONCE_BYTES = 12


class SealedStore(Store):
    """A store whose names are hashed and whose values are encrypted, each bound to its name.

    The ranks leave their addresses here, and NCCL its ids. A stranger can neither read nor replace one.
    """

    def __init__(self, inner: Store, secret: bytes) -> None:
        super().__init__()
        self._inner = inner
        self._secret = secret
        self._cipher = ChaCha20Poly1305(_derive(secret, "store values"))
        _stores.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        plain = value.encode() if isinstance(value, str) else value
        sealed: Any = nonce + self._cipher.encrypt(nonce, plain, key.encode())  # the stubs allow only text
        self._inner.set(self._hashed(key), sealed)

    def get(self, key: str) -> bytes:
        sealed = self._inner.get(self._hashed(key))
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], key.encode())
        except (InvalidTag, ValueError):
            raise EngineError("A process without the cluster's key has written to the ranks' store.") from None

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._inner.wait([self._hashed(key) for key in keys], *timeout)

    def check(self, keys: list[str]) -> bool:
        return self._inner.check([self._hashed(key) for key in keys])

    def add(self, key: str, amount: int) -> int:
        """The store does the sum, so a counter is not encrypted. Backends count only arrivals with them."""
        return self._inner.add(self._hashed(key), amount)

    def delete_key(self, key: str) -> bool:
        return self._inner.delete_key(self._hashed(key))

    def clone(self) -> "SealedStore":
        """NCCL takes a connection of its own for its monitor."""
        return SealedStore(self._inner.clone(), self._secret)  # type: ignore[attr-defined]

    def _hashed(self, key: str) -> str:
        return _derive(self._secret, f"store name {key}").hex()


_stores: list[SealedStore] = []  # a backend keeps only a store's C++ half alive, and a rank needs it until it ends


def prove_membership(group: Any, name: str, secret: bytes) -> None:
    """Each member of a new Gloo group proves the secret to each other, before any rows travel.

    Gloo gives a peer's place to whoever connects first. A proof names its sender and its receiver, so a stranger who
    has taken a place cannot make one out of those that arrive there.
    """

    def proofs(pairs: list[tuple[int, int]]) -> torch.Tensor:
        joined = b"".join(_derive(secret, f"group {name}: {sender} to {receiver}") for sender, receiver in pairs)
        return torch.frombuffer(bytearray(joined), dtype=torch.uint8)

    own_rank, members = group.rank(), range(group.size())
    expected = proofs([(member, own_rank) for member in members])
    arrived = torch.empty_like(expected)
    group.alltoall_base(arrived, proofs([(own_rank, member) for member in members]), [], []).wait()
    if not torch.equal(arrived, expected):
        raise EngineError("A process without the cluster's key has taken a rank's place in a Gloo group.")


def _derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")
