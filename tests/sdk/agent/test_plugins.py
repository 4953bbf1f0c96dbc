import sys

import pytest

from atmem_sdk import AtmemError
from atmem_sdk.agent import EpisodeSettings, open_environment
from atmem_sdk.agent.plugins import load_plugin
from atmem_sdk.agent.policy import load_policy_factory

PLUGIN_SOURCE = """
class StubEnvironment:
    goal = identity = observe = act = score = close = sight = reply = None
    def __init__(self, seed): self.received = (seed,)

class StubPolicy:
    sight = reply = None

def open_with_all(spec, *, seed, state_directory, resume):
    return StubEnvironment((spec, seed, state_directory, resume))
def open_with_kwargs(spec, **kwargs): return StubEnvironment((spec, *kwargs.values()))
def open_with_default(size="5", seed=0): return StubEnvironment((size, seed))
def open_with_resume(seed, resume): return StubEnvironment((seed, resume))
def open_with_folder(seed, folder=None, **kwargs): return StubEnvironment(folder)
def open_without_seed(number): return StubEnvironment(number)
def raise_type_error(seed): raise TypeError("raised by the factory")
def return_wrong_type(seed): return StubPolicy()
NUMBER = 1
"""


@pytest.fixture(autouse=True)
def plugin_in_working_directory(tmp_path, monkeypatch):
    (tmp_path / "local_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    load_plugin.cache_clear()
    sys.modules.pop("local_plugin", None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("StubEnvironment", 7),
        ("open_with_all", ("", 7, None, "old")),
        ("open_with_all:a:b", ("a:b", 7, None, "old")),
        ("open_with_kwargs", ("", 7, None, "old")),
        ("open_with_default", ("5", 7)),
        ("open_with_default:9", ("9", 7)),
        ("open_with_resume", (7, "old")),
    ],
)
def test_factory_receives_arguments_that_its_signature_accepts(name, expected):
    assert open_environment(f"local_plugin:{name}", seed=7, resume="old").received == (expected,)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("local_plugin:open_without_seed", "cannot be called with .str, seed"),
        ("local_plugin:StubEnvironment:9", "cannot be called with .str, seed"),
        (
            "local_plugin:return_wrong_type",
            "a StubPolicy, which lacks goal, identity, observe, act, score, close",
        ),
        ("local_plugin:open_with_folder", "named folder.*Rename the parameter to state_directory"),
        ("local_plugin:NUMBER", "not a function or class"),
        ("envs/local_plugin.py:StubEnvironment", "use the module name envs.local_plugin instead"),
    ],
)
def test_invalid_factory_raises_descriptive_error(name, cause):
    with pytest.raises(AtmemError, match=cause):
        open_environment(name)


def test_factory_receives_state_directory(tmp_path):
    environment = open_environment("local_plugin:open_with_all", state_directory=tmp_path)
    assert environment.received == (("", 0, tmp_path, None),)


def test_factory_exception_propagates():
    with pytest.raises(TypeError, match="raised by the factory"):
        open_environment("local_plugin:raise_type_error")


def test_working_directory_is_added_to_path_only_if_it_has_the_module(tmp_path):
    open_environment("datascope:AddTask:V1")
    with pytest.raises(AtmemError, match="No module named 'missing_plugin'"):
        open_environment("missing_plugin:StubEnvironment")
    assert str(tmp_path) not in sys.path


def test_policy_factory_takes_environment_and_settings_or_no_arguments():
    arguments = "environment", EpisodeSettings()

    def create_policy(name):
        return load_policy_factory(f"local_plugin:{name}")(*arguments)

    assert type(create_policy("StubPolicy")).__name__ == "StubPolicy"
    assert create_policy("open_with_resume").received == (arguments,)
    with pytest.raises(AtmemError, match=r"cannot be called with \(str, EpisodeSettings"):
        create_policy("StubEnvironment")
