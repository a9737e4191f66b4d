"""Errors, as OpenAI's API reports them."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException

from specjax.errors import BusyError, CancelledError, OptionError, PromptError, SpecjaxError

_CLIENT_LEFT = 499
"""nginx's status for this. Nobody is there to read it."""
_STATUSES = {
    PromptError: HTTPStatus.BAD_REQUEST,
    OptionError: HTTPStatus.BAD_REQUEST,
    BusyError: HTTPStatus.TOO_MANY_REQUESTS,
    CancelledError: _CLIENT_LEFT,
}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. Only the log has the details of a fault in specjax itself."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status, message = int(next(known, HTTPStatus.INTERNAL_SERVER_ERROR)), str(error)
    if is_ours := status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        logging.getLogger("specjax").error(f"A request failed: {error!r}")
        message = message if isinstance(error, SpecjaxError) else "The server failed. See its log."
    kind = "server_error" if is_ours else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}
