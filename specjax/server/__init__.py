"""OpenAI's API over an `Engine`, for `specjax serve`. It needs the `serve` extra."""
