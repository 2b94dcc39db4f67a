"""From a token as tokenizer.json spells it to the bytes that it stands for."""

import re

import tokenizers


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's stand-ins: a printable byte is itself, and the rest are moved past 255 in order.

    That is why a space, byte 32, appears in tokenizer.json as "Ġ", character 256 + 32.
    """
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    moved = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(moved)}


_BYTE_OF = _byte_alphabet()
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece spells a raw byte


def from_byte_level(token: str) -> bytes:
    """The bytes of a byte-level token.

    >>> from_byte_level("Ġthe")
    b' the'
    """
    try:
        return bytes(_BYTE_OF[char] for char in token)
    except KeyError:  # a token that was added by hand is stored as it is written
        return token.encode()


def token_bytes(decoder: tokenizers.decoders.Decoder | None, token: str, first: bool) -> bytes:
    """What a token adds to the text. Some decoders drop the space before the `first` one."""
    if isinstance(decoder, tokenizers.decoders.ByteLevel):
        return from_byte_level(token)
    if match := _FALLBACK_BYTE.fullmatch(token):
        return bytes.fromhex(match[1])
    if decoder is None:
        return (token if first else " " + token).encode()
    if first:
        return decoder.decode([token]).encode()
    return decoder.decode(["a", token]).removeprefix("a").encode()
