"""Heads: drafters that read the target's hidden states. Each kind is one file."""

from specjax.models.heads.head import Head
