"""Collects completions from a provider's OpenAI-compatible API, for the audit."""
