"""Works out the bytes of each token.

`tokenizers` decodes only to text, which loses a token that holds part of a UTF-8 character.
"""

import re
from collections.abc import Mapping

from specjax.errors import ModelError

RAW_BYTE = re.compile("<0x([0-9A-F]{2})>")

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted({*range(256)} - {*_PRINTABLE})
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}
"""The byte that each character stands for in a byte-level vocabulary, as GPT-2 defined it."""


def spellings(
    vocabulary: Mapping[int, str], added: Mapping[int, bool], decoder: str
) -> dict[int, bytes]:
    """Returns the bytes that each token adds to a text, by id. Special tokens are left out.

    Args:
        vocabulary: Each token's string in the tokenizer's vocabulary, by id.
        added: For the id of each added token, whether it is ordinary text and not special.
        decoder: The `decoder` section of tokenizer.json, as JSON.
    """
    steps = set(re.findall(r'"type": "(\w+)"', decoder)) - {"Sequence", "Fuse", "Strip"}
    sentencepiece = steps and steps <= {"Replace", "Metaspace", "ByteFallback"}
    if steps != {"ByteLevel"} and not sentencepiece:
        raise ModelError(
            "Grammars, and drafts with another tokenizer, need a byte-level or a SentencePiece "
            "tokenizer."
        )

    def to_bytes(token: str) -> bytes:
        if not sentencepiece and {*token} <= _BYTES.keys():
            return bytes(_BYTES[character] for character in token)
        if "ByteFallback" in steps and (byte := RAW_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return (token.replace("▁", " ") if sentencepiece else token).encode()

    return {i: to_bytes(token) for i, token in vocabulary.items() if added.get(i, True)}
