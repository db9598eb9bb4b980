"""Turns a key into something that may be stored, from which it is costly to guess the key."""

import asyncio
import hashlib


async def derive(secret: str, *context: str, salt: bytes) -> bytes:
    """scrypt, with its parameters for logins: 16 MiB and about 50 ms, in a thread."""
    salt = b"\0".join([*map(str.encode, context), salt])
    return await asyncio.to_thread(
        hashlib.scrypt, secret.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=32
    )
