import os
import subprocess
import sys


def test_a_second_start_reuses_the_programs_and_mends_a_torn_one(folders, tmp_path):
    command = sys.executable, "-m", "specjax", "generate", "--target", folders["llama"], "Hi"

    def start():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        assert b"Warning" not in done.stderr
        return next(tmp_path.rglob("jit_advance-*-cache"))

    program = start()
    written = program.stat().st_mtime_ns
    (torn := program.with_name("torn-cache")).write_bytes(b"half")
    os.utime(torn, (0, 0))
    assert start().stat().st_mtime_ns == written
    assert len(list(tmp_path.rglob("jit_advance-*-cache"))) == 1
    assert not torn.exists()
