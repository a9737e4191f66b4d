"""One job for several hosts, which must all decode the same rows."""

import hashlib
from collections.abc import Callable, Sequence

import jax
import numpy as np

from specjax.generation.request import Request
from specjax.hosts import Hosts

Prepare = Callable[[], list[Request]]


def pool_requests(hosts: Hosts, prepare: Prepare) -> tuple[list[Request], list[int]]:
    """Every host's requests, and where this host's own are among them.

    A host gets what it would get alone. What several ask for alike is decoded once.
    """
    if not hosts.several:
        return (requests := prepare()), list(range(len(requests)))
    lists = hosts.each(lambda: [request.due() for request in prepare()])
    names = [[(i, _digest(r, keyed=True)) for i, r in enumerate(requests)] for requests in lists]
    pool = {n: r for ns, rs in zip(names, lists, strict=True) for n, r in zip(ns, rs, strict=True)}
    places = {name: place for place, name in enumerate(pool)}
    return list(pool.values()), [places[name] for name in names[hosts.index]]


def agree_on_requests(hosts: Hosts, requests: Sequence[Request]) -> Sequence[Request]:
    """Checks that all hosts have the same requests, and gives them the first host's keys."""
    if not hosts.several:
        return requests
    # A grammar has a time limit, which one host could pass alone in the middle of the job.
    requests = hosts.own(lambda: [request.due() for request in requests])
    hosts.require_alike("prompts or options", lambda: [_digest(r, keyed=False) for r in requests])
    keys = hosts.first(lambda: [request.key for request in requests])
    return [request._replace(key=key) for request, key in zip(requests, keys, strict=True)]


def _digest(request: Request, keyed: bool) -> bytes:
    noise = [request.key] if keyed and request.options.temperature else []
    given = [request.tokens, request.options, noise, request.constraint]
    arrays, structure = jax.tree.flatten(given)
    digest = hashlib.sha256(repr((structure, sorted(request.stop))).encode())
    for array in map(np.asarray, arrays):
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.digest()
