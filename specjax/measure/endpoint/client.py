"""Requests to an OpenAI-compatible API: bounded in time, in size and in number."""

import contextlib
import email.utils
import ipaddress
import json
import logging
import math
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

import httpx

from specjax.errors import EndpointError, OptionError
from specjax.measure.endpoint.replies import BadReplyError, error_text, parse

KEY_ENV = "OPENAI_API_KEY"

_RETRY_STATUSES = {408, 409, 425, 429}
"""Timeout, conflict, too early and too many requests. These are retried, as is any 5xx."""
_PROMPT_STATUSES = {400, 413, 422}
"""Bad, too large and unprocessable requests. These may be the fault of one prompt alone."""
_MAX_BYTES = 2**24
"""The limit on a reply, far above the size of any completion."""
_FIRST_BACKOFF, _MAX_BACKOFF, _MAX_WAIT = 0.5, 30, 300
"""In seconds. A retry waits for a backoff that doubles up to its limit, unless the provider names
a wait. One above `_MAX_WAIT` would look like a hang, so the run ends, to be resumed later."""


class CapReachedError(EndpointError):
    """`max_requests` have been made."""


class PromptFailedError(EndpointError):
    """The provider works, but gives no completion of this prompt."""


class RefusedError(EndpointError):
    """The provider would refuse any other prompt too."""


class Client(contextlib.AbstractContextManager["Client"]):
    """A provider's API. The key goes into one header and nowhere else, and never to a redirect."""

    def __init__(self, url: str, key_env: str, timeout: float, retries: int, cap: int) -> None:
        self._base, self._key = _base(url), _key(key_env)
        self._key_env, self._timeout, self._retries, self._left = key_env, timeout, retries, cap
        self._next_attempt = 0.0
        self.name = str(self._base.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        """The URL without the parts that may hold a secret."""
        local = _is_loopback(self._base.host)
        if self._key and self._base.scheme == "http" and not local:
            warnings.warn(f"The key in {key_env} goes to {self.name} unencrypted.", stacklevel=2)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self._key:
            logging.getLogger("specjax").info(f"Sending the key in {key_env} to {self.name}.")
        try:
            self._http = httpx.Client(headers=headers, timeout=timeout, trust_env=not local)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise EndpointError(
                f"The environment's proxy or certificates cannot be used ({type(error).__name__})."
            ) from None

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def complete(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Asks for one completion and returns its fields. A transient failure is retried."""
        for attempt in range(self._retries + 1):
            if not self._left:
                raise CapReachedError("The cap on requests is reached.")
            time.sleep(max(0, self._next_attempt - time.monotonic()))
            self._left -= 1
            try:
                return self._attempt(body)
            except BadReplyError as error:
                fault = f"{self.name} {self._redact(error)}"
                backoff = min(_FIRST_BACKOFF * 2.0**attempt, _MAX_BACKOFF)
                wait = backoff if error.wait is None else error.wait
                if not error.retry:
                    raise PromptFailedError(f"{fault}.") from None
            if wait > _MAX_WAIT:
                raise RefusedError(f"{fault}, and asks for a wait of {wait:.0f} s.")
            self._next_attempt = time.monotonic() + wait
            if attempt < self._retries:
                logging.getLogger("specjax").info(f"{fault}. Trying again in {wait:.1f} s.")
        raise EndpointError(f"{fault}.")

    def _attempt(self, body: Mapping[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        response, content = self._post(body, start + self._timeout)
        seconds, status = time.perf_counter() - start, response.status_code
        if response.is_success:
            return parse(content, body) | {"seconds": seconds}
        fault = f"answered {status}: {error_text(content)}"
        if status in _RETRY_STATUSES or status >= 500:
            raise BadReplyError(fault, wait=_retry_after(response.headers.get("Retry-After", "")))
        if status in _PROMPT_STATUSES:
            raise BadReplyError(fault, retry=False)
        remedy = f"the key in {self._key_env}" if status in (401, 403) else "the URL and the model"
        raise RefusedError(f"{self.name} {self._redact(fault)}. Check {remedy}.")

    def _post(self, body: Mapping[str, Any], deadline: float) -> tuple[httpx.Response, bytes]:
        route = "/chat/completions" if "messages" in body else "/completions"
        url, content = self._base.copy_with(path=self._base.path.rstrip("/") + route), bytearray()
        late = BadReplyError(f"gave no whole reply within {self._timeout:g} s")
        payload, headers = json.dumps(body), {"Content-Type": "application/json"}
        try:
            with self._http.stream("POST", url, content=payload, headers=headers) as response:
                for piece in response.iter_bytes():
                    content += piece
                    if time.perf_counter() > deadline:
                        raise late
                    if len(content) > _MAX_BYTES:
                        raise BadReplyError(f"sent over {_MAX_BYTES >> 20} MB", retry=False)
        except httpx.TimeoutException:
            raise late from None
        except (httpx.ConnectError, UnicodeError) as error:
            raise BadReplyError(f"cannot be reached ({error})") from None
        except httpx.HTTPError as error:
            raise BadReplyError(f"sent a truncated or broken reply ({error})") from None
        return response, bytes(content)

    def _redact(self, fault: object) -> str:
        """Hides secrets, which some providers quote back, and characters that a terminal obeys."""
        text, secrets = str(fault), [self._key, self._base.password, *self._base.params.values()]
        for secret in filter(None, secrets):
            text = text.replace(secret, "[hidden]")
        return "".join(c if c.isprintable() else " " for c in text[:300]).rstrip(". ")


def _base(url: str) -> httpx.URL:
    """The root of the API at a URL. A bare host stands for its /v1."""
    with contextlib.suppress(httpx.InvalidURL, TypeError, UnicodeError):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return parsed.copy_with(path=path or "/v1")
    raise OptionError("The endpoint must be a URL, such as http://localhost:8080/v1.")


def _key(variable: str) -> str:
    if variable != KEY_ENV and variable not in os.environ:
        raise OptionError("key_env (--key-env) must be the name of a variable that is set.")
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise OptionError(f"The key in {variable} has a character that no header can hold.")
    return key


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _retry_after(value: str) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or a date. None if neither."""
    with contextlib.suppress(ValueError):
        return max(0, seconds) if math.isfinite(seconds := float(value)) else None
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
