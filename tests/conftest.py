import functools
import gc
import os
import signal
from pathlib import Path

import huggingface_hub.constants
import jax
import pytest

import specjax
from specjax.generation import calibration
from specjax.ops import native
from specjax.policies.per_draft import PerDraftPolicy
from tests.support import checkpoints
from tests.support.blocks import write_block
from tests.support.costs import costs, tree_costs
from tests.support.gate import gate  # noqa: F401
from tests.support.heads import write_head
from tests.support.hub import UNAVAILABLE, pretending
from tests.support.packages import their_python  # noqa: F401

# Tiny models spend their time compiling, not running. The variables also reach child processes.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version__.startswith("0.10."):  # XLA aborts at a flag that it does not know
    QUICK = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", QUICK)
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("SPECJAX_PROGRAMS", "1024")  # tests share many more shapes than a service has
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
gc.set_threshold(100_000, 20, 100)  # tracing makes millions of objects that stay alive


def instruction_sets():
    try:
        return native.instruction_sets()
    except native.KernelsUnavailableError:
        return []


def pytest_generate_tests(metafunc):
    """`backend` is plain JAX and the best kernels; `any_backend` and `isa` cover every set."""
    sets = instruction_sets()
    choices = {"backend": ["jax", *sets[:1]], "any_backend": ["jax", *sets], "isa": sets}
    for name, values in choices.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, values)


def pytest_collection_modifyitems(items):
    """Tests that take minutes go first, or one worker would wait for the other at the end."""
    longest = "test_accelerator", "test_hosts", "test_install"
    items.sort(key=lambda item: item.path.stem not in longest)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    """Names the real models that could not be had, so that a green run does not hide them."""
    reasons = {report.longrepr[-1] for report in terminalreporter.stats.get("skipped", [])}
    for reason in sorted(reason for reason in reasons if UNAVAILABLE in reason):
        terminalreporter.write_line(reason, yellow=True)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny checkpoints with one tokenizer. "near" and "far" are "llama" with noise added."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {
        "llama": checkpoints.write_llama(root / "llama"),
        "near": checkpoints.write_llama(root / "near", noise=0.08),
        "far": checkpoints.write_llama(root / "far", noise=0.4),
        "gemma": checkpoints.write_gemma(root / "gemma"),
        "gpt2": checkpoints.write_gpt2(root / "gpt2"),
        "hybrid": checkpoints.write_hybrid(root / "hybrid"),
        "near hybrid": checkpoints.write_hybrid(root / "near hybrid", noise=0.03),
        "gemma4": checkpoints.write_gemma4(root / "gemma4"),
        "lfm2": checkpoints.write_family(root / "lfm2", "lfm2", full_attn_idxs=[0]),
        "olmo": checkpoints.write_family(root / "olmo", "olmo2"),
        "head": write_head(root / "head", fc_norm=True, norm_before_residual=True),
        "dspark": write_block(root / "dspark", trimmed=True),
        "dflash": write_block(root / "dflash", "dflash", "z-lab"),
        "dflash2": write_block(root / "dflash2", "dflash2", "z-lab"),
    }


@pytest.fixture(scope="session")
def tiny(folders):
    @functools.cache
    def load(name, backend=None, **options):
        return specjax.load(folders[name], backend=backend, **options)

    return load


@pytest.fixture
def stand_ins(monkeypatch, folders, tmp_path):
    """For examples: tiny models answer to the hub's names, in a folder with files of prompts."""
    hub = pretending(lambda name: folders["near" if "135M" in name else "llama"])

    monkeypatch.chdir(tmp_path)
    Path("question.jsonl").write_text('{"category": "qa", "turns": ["Why?"]}')
    Path("scripts").mkdir()
    Path("scripts/editing.jsonl").write_text('{"prompt": "Mend this."}')
    with hub:
        yield


@pytest.fixture
def optimized():
    """For tests that spend their time running, as those that draw many samples do."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def transformers():
    import transformers

    return transformers


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the trainer's cache out of the home folder, and the hub's where it was."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def given_costs():
    """So "auto" drafts as it would with a cheap draft, and no test depends on the clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "measure", lambda *parts: costs(0.01, 0.01, k=parts[-1]))
        patch.setattr(calibration, "measure_trees", lambda *parts: tree_costs(1.1, parts[-1]))
        yield


@pytest.fixture(autouse=True, scope="session")
def one_width():
    """Compiling "auto" for its widest pass alone takes half as long, and changes no result."""
    widths = vars(PerDraftPolicy)["widths"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PerDraftPolicy, "widths", staticmethod(lambda k: (k,)))
        yield widths


@pytest.fixture
def all_widths(one_width, monkeypatch):
    """For tests of "auto" itself, as users get it."""
    monkeypatch.setattr(PerDraftPolicy, "widths", one_width)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """A program takes hundreds of memory mappings, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def compile_once(tmp_path_factory):
    """Copies of a tiny model differ to `jax.jit`, but are the same program to XLA.

    SPECJAX_TEST_PROGRAMS names a folder that keeps the programs from one run to the next.
    """
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    folder = os.environ.get("SPECJAX_TEST_PROGRAMS") or str(shared / "compiled")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
