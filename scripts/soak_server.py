"""Send a server many mixed requests, check each reply, and watch the server's memory."""

import contextlib
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from serving import serving

import specjax
from specjax.cli import run

CLIENTS, REPORTS = 12, 8
"""There are more clients than rows, so that some requests wait."""
KINDS = {"whole": 5, "stream": 5, "group": 2, "regex": 2, "closed": 2, "timeout": 2, "bad": 2}
"""Each kind of request, and its weight."""
BAD = {"temperature": -1}, {"prompt": ""}, {"regex": "("}, {"n": 0}, {"prompt": [10**9]}, {"x": 1}
PROMPTS = [f"{'Facts, one to a line. ' * (n % 4)}The number after {n} is" for n in range(40)]
BUDGET = 12


def main(
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct", requests: int = 2000, seed: int = 0
) -> None:
    """Each greedy text is compared with that of the same request alone. Exits 1 if any is wrong."""
    model = specjax.load(target, quantize="int8")
    alone = {x: specjax.generate(model, x, max_new_tokens=BUDGET).text for x in PROMPTS}
    outcomes, megabytes = Counter(), []
    with serving(target, "--quantize", "int8", "--draft", "lookup") as (client, server):
        with ThreadPoolExecutor(CLIENTS) as pool:
            found = pool.map(
                lambda i: _ask(client, random.Random(f"{seed} {i}"), alone), range(requests)
            )
            for done, outcome in enumerate(found, 1):
                outcomes[outcome] += 1
                if done % max(1, requests // REPORTS) == 0:
                    megabytes.append(psutil.Process(server.pid).memory_info().rss // 10**6)
        client.post("completions", json={"model": "m", "prompt": "Last"})
        metrics = client.get(client.base_url.join("/metrics")).text.splitlines()
    for (kind, right), count in sorted(outcomes.items()):
        print(f"{kind}: {count} {'right' if right else 'WRONG'}")
    print(
        *(x for x in metrics if x.startswith(("specjax_pend", "specjax_completions_t"))), sep="\n"
    )
    print(f"Resident MB after each {requests // REPORTS} requests: {megabytes}")
    if not all(right for _, right in outcomes) or "specjax_pending 0.0" not in metrics:
        sys.exit(1)


def _ask(client, chance, alone):
    """Returns the kind of request, and whether its reply was right."""
    (kind,), prompt = chance.choices([*KINDS], [*KINDS.values()]), chance.choice(PROMPTS)
    body = {"model": "m", "prompt": prompt, "max_tokens": BUDGET, "temperature": 0}
    endless = {"max_tokens": 2000, "min_tokens": 2000}

    def texts(**changes):
        return [
            x["text"] for x in client.post("completions", json=body | changes).json()["choices"]
        ]

    match kind:
        case "whole":
            return kind, texts(logprobs=chance.choice([None, 3])) == [alone[prompt]]
        case "group":
            return kind, texts(n=3) == [alone[prompt]] * 3
        case "regex":
            words = [f"{chance.randrange(1000)}" for _ in range(3)]
            return kind, texts(regex="|".join(words), temperature=1)[0] in words
        case "bad":
            return kind, client.post(
                "completions", json=body | chance.choice(BAD)
            ).status_code == 400
        case "timeout":
            with contextlib.suppress(httpx.ReadTimeout):
                client.post("completions", json=body | endless, timeout=httpx.Timeout(60, read=0.1))
                return kind, False
            return kind, True
    changes = {"stream": True} | (endless if kind == "closed" else {})
    with client.stream("POST", "completions", json=body | changes) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        if kind == "closed":
            return kind, "choices" in json.loads(next(events))
        *chunks, last = events
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    return kind, (text, last) == (alone[prompt], "[DONE]")


if __name__ == "__main__":
    run(main)
