"""`specjax serve` in a process of its own, for the scripts that measure it."""

import contextlib
import re
import subprocess
import sys
import threading

import httpx


@contextlib.contextmanager
def serving(target, *flags):
    """Yields a client for the server, which calls its model "m", and the process."""
    command = [sys.executable, "-m", "specjax", "serve", "--target", target, "--name", "m"]
    command += ["--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if url := re.search(r"http://\S+", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            with httpx.Client(base_url=url[0], timeout=600) as client:
                yield client, process
        finally:
            process.terminate()
            process.wait()
