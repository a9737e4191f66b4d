"""What an earlier release stored still opens, and its work goes on from there."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.distill.data import responses
from specjax.distill.loop import Loop
from specjax.generation import calibration
from tests.support.samples import TARGET, inside, new_learner, run

FIRST, *LATER = sorted(Path(__file__).with_name("samples").iterdir())


@pytest.fixture(
    autouse=True, params=[FIRST, *(pytest.param(p, marks=pytest.mark.real) for p in LATER)]
)
def samples(request, tmp_path):
    with inside(shutil.copytree(request.param, tmp_path / "samples")):
        yield


def require(name):
    if not Path(name).exists():
        pytest.skip(f"That release stored no {name}.")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", ["draft", "head", "block"])
def test_a_runs_checkpoint_holds_the_weights_of_its_export(name, monkeypatch):
    """Getting as far as the loop takes the run's record, its fingerprints and its cache too."""
    require(name)

    class ResumedError(Exception):
        pass

    def stop(loop, budget):
        raise ResumedError(loop.progress.step, loop.student.to_draft(loop.state.student))

    monkeypatch.delattr(responses, "respond")
    monkeypatch.delattr(responses, "_score_chunk")
    monkeypatch.setattr(Loop, "run", stop)
    with pytest.raises(ResumedError) as resumed:
        run(name, "--steps", "2")
    (step, restored), export = resumed.value.args, specjax.load(name)
    assert step == 1
    assert specjax.draft.drafter(export, specjax.load(TARGET))
    if name == "head":  # whose export may also hold a copy of the target's embedding
        export.weights.pop("embedding.weight", None)
    for ours, stored in zip(jax.tree.leaves(restored), jax.tree.leaves(export), strict=True):
        np.testing.assert_array_equal(ours, stored)


@pytest.mark.real
@pytest.mark.parametrize("name", ["draft", "head", "block"])
def test_a_run_resumes_from_its_checkpoint_and_cache(name, monkeypatch, capsys):
    require(name)
    monkeypatch.delattr(responses, "respond")
    before = lines(f"{name}/metrics.jsonl")
    run(name, "--steps", "2")
    assert "Resuming from step 1" in capsys.readouterr().err
    after = lines(f"{name}/metrics.jsonl")
    assert after[: len(before)] == before
    assert after[-1]["step"] == 2


def test_a_job_resumes():
    *kept, last = lines("job.jsonl")
    Path("job.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    run("job")
    assert lines("job.jsonl")[:-1] == kept
    assert lines("job.jsonl")[-1]["tokens"] == last["tokens"]


def test_a_sweep_is_tabulated_from_its_completions():
    before = lines("sweep/completions.jsonl"), Path("sweep/tables.md").read_text()
    Path("sweep/tables.md").unlink()
    run("sweep")
    assert (lines("sweep/completions.jsonl"), Path("sweep/tables.md").read_text()) == before


def test_collected_replies_are_not_asked_for_again(capsys):
    before = lines("collected.jsonl")
    run("collected", "--endpoint", before[0]["endpoint"], "--retries", "0")
    assert "over 5 requests" in capsys.readouterr().out
    assert lines("collected.jsonl") == before


def test_a_calibration_is_read():
    paths = list(Path("cache/specjax/calibration").iterdir())
    assert paths
    for path in paths:
        stored = json.loads(path.read_text())
        if "trees" in stored:
            found = calibration._read(path.stem, {"trees": (2, 2)})
        else:
            found = calibration._stored(path.stem, k=3)._asdict()
        for name in stored.keys() - {"version"}:
            assert found[name].tolist() == stored[name]


def test_a_learner_is_restored():
    require("learner.safetensors")
    learner = new_learner()
    learner.restore("learner.safetensors")
    learner.save("again.safetensors")
    old, new = (load_file(f"{name}.safetensors") for name in ("learner", "again"))
    assert learner.steps == 1
    assert jax.tree.all(jax.tree.map(np.array_equal, old, new))


def test_a_run_resumes_though_its_prompts_are_rendered_otherwise_now(capsys):
    record = json.loads(Path("draft/run.json").read_text())
    if "template_args" in record["settings"]:
        pytest.skip("That release rendered prompts as this one does.")
    record["settings"]["prompts"] = "another digest"
    Path("draft/run.json").write_text(json.dumps(record))
    run("draft", "--steps", "1")
    assert "now give other tokens" in capsys.readouterr().err
