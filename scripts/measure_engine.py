"""Measure an engine and the server against `generate_batch`, shared prompts, and a weight swap."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from serving import serving

import specjax
from specjax.cli import run
from specjax.measure.tasks import default_examples
from specjax.text.chat import as_chat
from specjax.text.prompts import read_prompts

CLIENTS = 8


def main(
    target: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: Path | None = None,
    count: int = 16,
    max_new_tokens: int = 64,
    turns: int = 3,
) -> None:
    """Decoding is greedy, with the draft in int8. The three ways take turns."""
    examples = list(read_prompts(prompts) if prompts else default_examples())
    chats = [as_chat(example.prompt) for example in examples[:count]]
    model = specjax.load(target)
    options = {"draft": specjax.load(draft, quantize="int8"), "max_new_tokens": max_new_tokens}
    with specjax.Engine(model, **options) as engine, serving(target, "--draft", draft) as (http, _):

        def post(chat):
            body = {"model": "m", "messages": chat, "max_tokens": max_new_tokens, "temperature": 0}
            return http.post("chat/completions", json=body).json()["choices"][0]["message"][
                "content"
            ]

        ways = {
            "generate_batch": lambda x: [
                o.text for o in specjax.generate_batch(model, x, **options)
            ],
            "Threads": lambda x: _by_clients(lambda chat: engine.submit(chat).result().text, x),
            "HTTP clients": lambda x: _by_clients(post, x),
        }
        _compare(ways, chats, turns, lambda chat: specjax.generate(model, chat, **options).text)
    outs = specjax.generate_batch(model, chats[:1], n=8, **options)
    read = sum(out.stats.prompt_tokens - out.stats.cached_tokens for out in outs)
    print(f"n=8 read {read} tokens of a prompt of {outs[0].stats.prompt_tokens}.")
    for held in {}, {"quantize": "int8"}, {"backend": "jax"}:
        _time_swap(target, held, turns)


def _by_clients(ask, chats):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(ask, chats))


def _compare(ways, chats, turns, alone):
    """Before each timing, other prompts replace the prefixes that the rows still hold."""
    expected, seconds = [alone(chat) for chat in chats], {name: [] for name in ways}
    same, others = dict.fromkeys(ways, 0), [as_chat(f"Say {n}.") for n in range(CLIENTS)]
    for _ in range(turns):
        for name, way in ways.items():
            way(others)
            texts, taken = _timed(way, chats)
            seconds[name].append(taken)
            same[name] += sum(a == b for a, b in zip(texts, expected, strict=True))
    print("| Way | Seconds | Speed over generate_batch | Texts as alone |\n|---|---|---|---|")
    for name, each in seconds.items():
        ratio = sum(seconds["generate_batch"]) / sum(each)
        times = ", ".join(f"{x:.1f}" for x in each)
        print(f"| {name} | {times} | {ratio:.2f} | {same[name]} of {turns * len(chats)} |")


def _time_swap(target, held, turns):
    model, compiled = specjax.load(target, **held), []
    weights = jax.block_until_ready(specjax.load(target).named_weights())
    specjax.generate(model, [0], max_new_tokens=2)

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    specjax.generate(model.with_weights(weights), [0], max_new_tokens=2)
    jax.monitoring.unregister_event_duration_listener(listen)
    pairs = [
        (
            _timed(model.with_weights, weights)[1],
            _timed(lambda x: specjax.load(x, **held), target)[1],
        )
        for _ in range(turns)
    ]
    swap, load = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"A swap with {held}: {swap:.2f} s, {swap / load:.2f} of loading, {len(compiled)} compiled."
    )


def _timed(function, argument):
    start = time.perf_counter()
    return jax.block_until_ready(function(argument)), time.perf_counter() - start


if __name__ == "__main__":
    run(main)
