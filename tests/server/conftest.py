import contextlib
import threading

import openai
import pytest

import specjax
from specjax.server import listening
from specjax.server.routes import Routes
from specjax.server.service import Service
from tests.support.checkpoints import write_llama, write_tokenizer
from tests.support.templates import SKIPPING


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Its template takes tools and has markers of reasoning."""
    folder = write_llama(tmp_path_factory.mktemp("served"))
    return specjax.load(write_tokenizer(folder, template=SKIPPING))


@pytest.fixture(scope="session")
def serving(target, tiny):
    """Runs a server in a thread, and gives OpenAI's client for it."""

    @contextlib.contextmanager
    def serving(target=target, **options):
        options = {"draft": tiny("near"), "num_draft": 4, "batch_size": 3} | options
        with specjax.Engine(target, **options) as engine, listening.bound("127.0.0.1", 0) as own:
            server = listening.web_server(Routes(Service(engine, "tiny"), "secret", 50_000).app())
            own.listen()
            url, thread = listening.url_of(own), threading.Thread(target=server.run, args=[[own]])
            thread.start()
            try:
                with openai.OpenAI(base_url=url, api_key="secret", max_retries=0) as client:
                    yield client, engine
            finally:
                server.should_exit = True
                thread.join()

    return serving


@pytest.fixture(scope="module")
def client(serving):
    with serving(max_new_tokens=200) as (client, _):
        yield client
