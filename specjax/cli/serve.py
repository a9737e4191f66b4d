"""`specjax serve`."""

import functools
import warnings
from typing import Annotated

import specjax
from specjax import interrupts
from specjax.cli import flags
from specjax.cli.output import note
from specjax.cli.pair import Pair
from specjax.errors import OptionError, needing_extra

_KEY_VARIABLE = "SPECJAX_API_KEY"
_MAX_BYTES = 8 * 2**20
"""About two million tokens of English, which is more than any context holds."""
_server = functools.partial(flags.flag, "Server")


@flags.grouped()
def serve(
    models: flags.Models,
    host: Annotated[str, _server("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server("0 takes any free port.", min=0, max=65535)] = 8000,
    name: Annotated[
        str | None, _server("What clients call the model. By default --target.")
    ] = None,
    api_key: Annotated[
        str | None, _server("Clients must send this key.", envvar=_KEY_VARIABLE)
    ] = None,
    batch_size: Annotated[int, _server("Completions decoded at once.", min=1)] = 8,
    max_waiting: Annotated[int, _server("Completions that may wait for a row.", min=0)] = 1024,
    max_request_bytes: Annotated[int, _server("The largest body.", min=1)] = _MAX_BYTES,
    drain_seconds: Annotated[int, _server("The most that a stop waits for requests.", min=1)] = 300,
    keep_reasoning: Annotated[
        bool, _server("Leave reasoning in the content, as an audit needs.", name="--keep-reasoning")
    ] = False,
    max_new_tokens: Annotated[int, _server("The budget of a chat that names none.")] = 1024,
    num_draft: flags.NumDraft = None,
    tree: flags.Tree = None,
    verifier: flags.VerifierName = "block",
) -> None:
    """Serve OpenAI's completions and chat API."""
    with needing_extra("serve", "specjax serve"):
        from specjax.server import listening
        from specjax.server.routes import Routes
        from specjax.server.service import Service
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise OptionError("The API key must be ASCII text with no spaces, and not empty.")
    options = flags.Decoding(num_draft, verifier, max_new_tokens, tree=tree).options()
    with listening.bound(host, port) as endpoint:
        if api_key is None and not listening.is_loopback(endpoint):
            warnings.warn(
                f"Anyone who reaches {host} can use it. Set {_KEY_VARIABLE}.", stacklevel=1
            )
        target, draft = Pair.open(models).prepared([[0]], options).load()
        options |= {"batch_size": batch_size, "max_waiting": max_waiting}
        with specjax.Engine(target, draft=draft, **options) as engine:
            note("Compiling.")
            # Samples of one prompt share it, and "auto" compiles the rest after the first token.
            for size in 2, 1:
                engine.submit_group([0, 0], min(size, batch_size), max_new_tokens=1)[-1].result()
            service = Service(engine, name or models.target, not keep_reasoning)
            server = listening.web_server(
                Routes(service, api_key, max_request_bytes).app(), drain_seconds
            )
            with interrupts.deferred() as stopping:
                endpoint.listen()
                note(f"Serving {service.name} at {listening.url_of(endpoint)}")
                server.should_exit = stopping.is_set()
                server.run([endpoint])
