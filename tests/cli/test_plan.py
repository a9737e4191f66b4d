import json
from pathlib import Path

BRIEF = "--num-draft", 4, "--seconds", 1e-9


def test_it_advises_and_overwrites_no_plot(run, folders, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    out = run("plan", *BRIEF).out
    assert all(word in out for word in ("alpha 0.", "predicted", "measured", "auto"))
    document = json.loads(run("plan", "--draft", folders["far"], "--json", *BRIEF).out)
    assert len(document["candidates"]) == 2
    assert document["plot"] == "plan-2.png"
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in run("plan", "--plot", "plan.png", status=1).err
