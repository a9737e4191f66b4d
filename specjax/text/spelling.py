"""The bytes of each token, which `tokenizers` gives only as text, losing any half character."""

import re
from collections.abc import Mapping

from specjax.errors import ModelError

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
"""GPT-2's letter for each byte."""


def spellings(
    vocabulary: Mapping[int, str], added: Mapping[int, bool], decoder: str
) -> dict[int, bytes]:
    """`added` says of each added token whether it is ordinary text. `decoder` is its JSON."""
    steps = set(re.findall(r'"type": "(\w+)"', decoder)) - {"Sequence", "Fuse", "Strip"}
    pieces = steps and steps <= {"Replace", "Metaspace", "ByteFallback"}
    if steps != {"ByteLevel"} and not pieces:
        raise ModelError("A grammar needs a byte-level or a SentencePiece tokenizer.")

    def spell(token: str) -> bytes:
        if "ByteLevel" in steps:
            return (
                bytes(map(_BYTES.__getitem__, token))
                if {*token} <= _BYTES.keys()
                else token.encode()
            )
        if "ByteFallback" in steps and (byte := re.fullmatch("<0x([0-9A-F]{2})>", token)):
            return bytes.fromhex(byte[1])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    return {i: spell(token) for i, token in vocabulary.items() if added.get(i, True)}
