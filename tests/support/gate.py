"""Holds an engine's thread before each step of its scheduler."""

import threading

import pytest

from specjax.generation.worker import Worker

_PATIENCE = 120
"""A test that fails with the gate shut ends after this many seconds, and does not hang."""


class Gate:
    def __init__(self):
        self._allowed, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._is_open = False

    def allow(self):
        """Lets one step through, and does not wait for it."""
        self._allowed.release()

    def step(self, count=1):
        for _ in range(count):
            self.allow()
            assert self._done.acquire(timeout=_PATIENCE)

    def open(self):
        self._is_open = True
        self._allowed.release()

    def pass_through(self, worker, step):
        if not self._is_open and not self._allowed.acquire(timeout=_PATIENCE):
            self.open()
        worker._rounds = 1
        step(worker)
        self._done.release()


@pytest.fixture
def gate(monkeypatch):
    gate, step = Gate(), Worker._step
    monkeypatch.setattr(Worker, "_step", lambda worker: gate.pass_through(worker, step))
    return gate
