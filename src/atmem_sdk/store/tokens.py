"""Bearer tokens. The database stores only the digests of their secrets."""

import hashlib
import re
import secrets
import time
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from atmem_sdk.errors import Refused
from atmem_sdk.store.catalog import require_name
from atmem_sdk.store.database import Database
from atmem_sdk.store.statements import get_statements

TOKEN_PATTERN = re.compile(r"atmem_[A-Za-z0-9_-]{43}")
TOKEN_CACHE_SECONDS = 1.0
"""How long a server may cache a token, counted from the start of its lookup."""


class Token(Struct, frozen=True):
    """A token's permissions. Its name is the `actor` of the entries that it writes."""

    namespace: str
    name: str
    read_only: bool
    created: float


class TokenStore:
    """The tokens of every namespace in one database."""

    def __init__(self, database: Database) -> None:
        self._database, self._sql = database, get_statements(database.backend)

    def create_token(self, namespace: str, name: str, *, read_only: bool) -> str | None:
        """Create a token and return its secret, or None if the name is in use."""
        secret = f"atmem_{secrets.token_urlsafe(32)}"
        token = Token(
            **_validate_key(namespace, name), read_only=read_only, created=self._database.now()
        )
        return secret if self.insert_token(_hash_secret(secret), token) else None

    def insert_token(self, digest: str, token: Token) -> bool:
        """Store a token unless its name is in use. Returns whether `digest` is now stored."""
        self._database.execute(self._sql.insert_token, asdict(token) | {"digest": digest})
        return digest in self._select_tokens(self._sql.find_token_by_digest, {"digest": digest})

    def find_token(self, secret: str) -> Token | None:
        """Return the token that has this secret, or None if there is none."""
        digest = _hash_secret(secret)
        return self._select_tokens(self._sql.find_token_by_digest, {"digest": digest}).get(digest)

    def read_tokens(self, namespace: str | None) -> dict[str, Token]:
        """Return the tokens of one namespace, or of all if it is None, by digest."""
        tokens = self._select_tokens(self._sql.list_tokens, {}).items()
        return {digest: token for digest, token in tokens if namespace in (None, token.namespace)}

    def revoke_token(self, namespace: str, name: str) -> None:
        """Delete a token, and wait until every server's cache of it has expired."""
        key = _validate_key(namespace, name)
        if not self._select_tokens(self._sql.find_token_by_name, key):
            raise Refused(f"The namespace {namespace!r} has no token named {name!r}.")
        self._database.execute(self._sql.delete_token, key)
        time.sleep(TOKEN_CACHE_SECONDS)

    def _select_tokens(self, sql: str, parameters: dict[str, Any]) -> dict[str, Token]:
        rows = self._database.execute(sql, parameters).rows
        return {
            digest: Token(namespace, name, bool(read_only), created)
            for digest, namespace, name, read_only, created in rows
        }


def _hash_secret(secret: str) -> str:
    """Return the secret's digest. A secret has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _validate_key(namespace: str, name: str) -> dict[str, str]:
    return {
        "namespace": require_name("namespace", namespace),
        "name": require_name("token's name", name),
    }
