import gc
import os
import shutil

import filelock
import hypothesis
import pytest

from ctrl_ft import api
from ctrl_ft.labelling.encoder_files import open_entailment
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.runtime import placement
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import loading
from ctrl_ft.weights.opening import open_model
from tests import support
from tests.rewriting import dishes

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection():
    """The process that only deals tests out to others never gets here, and so never waits for TensorFlow."""
    with native_stderr_silenced():
        placement.place(config.Hardware(cpu_replicas=4))
        import_tensorflow().config.list_logical_devices()  # Fixes those four for every test.
    # Optimizing the graph of a tiny model takes longer than it saves.
    import_tensorflow().config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture(autouse=True)
def _quick_collections():
    """TensorFlow keeps millions of objects from the graphs of earlier tests, and each collection would search them."""
    gc.set_threshold(100_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def for_all_workers(tmp_path_factory):
    """A folder that the processes of one test run share, for what takes long to make."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return support.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return support.write_table(tmp_path_factory.mktemp("table") / "rows.jsonl")


@pytest.fixture(scope="session")
def tuned(corpus, for_all_workers):
    """A finished run whose three codes steer, trained on two devices. Tests must leave it as it is."""
    options = support.TINY | {
        "steps": 300,
        "batch_size": 16,
        "learning_rate": 1e-2,
        "strategy": "mirrored",
        "cpu_replicas": 2,
        "labeller": True,
    }
    with filelock.FileLock(for_all_workers / "tuned.lock"):
        run = for_all_workers / "tuned"
        return run if (run / "model").exists() else api.train(input=corpus, output=run, **options)


@pytest.fixture(scope="session")
def teacher(for_all_workers):
    """A tiny chat model that rewrites the rows of `dishes`."""
    with filelock.FileLock(for_all_workers / "teacher.lock"):
        folder = for_all_workers / "teacher"
        return folder / "run" if (folder / "run/model").exists() else dishes.train_teacher(folder)


@pytest.fixture(scope="session")
def ctrl_tokenizer(tmp_path_factory):
    return loading.load(support.write_ctrl_vocabulary(tmp_path_factory.mktemp("vocabulary")))


@pytest.fixture(scope="session")
def real_ctrl_tokenizer():
    return loading.load(support.shared("ctrl-vocab"))


def _from_the_hub(name):
    try:
        return open_model(name)
    except InputError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {name} from the hub")


@pytest.fixture(scope="session")
def distilgpt2():
    return _from_the_hub("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def smollm2():
    return _from_the_hub("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="session")
def entailment():
    model = open_entailment()
    if model is None and not os.environ.get("CI"):
        pytest.skip("needs the entailment model from the hub")
    return model


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    flags = "quic background-networking component-update sync gpu".split()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{flag}" for flag in flags])
