import re
from pathlib import Path
from typing import Literal

import pytest

from prefixgate.config.load import load_options, load_settings
from prefixgate.config.schema import setting_paths
from prefixgate.config.yaml_file import read_yaml
from prefixgate.errors import UserError
from router.sections import Section
from router.settings.gateway import Settings

EXAMPLE = Path(__file__).parents[2] / "config.yaml"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text="", environ=None, flags=None, encoding="utf-8"):
        Path("c.yaml").write_bytes(text.encode(encoding))
        return load_settings("c.yaml", environ or {}, flags or {})

    return load


def refusal(load, *arguments, **named):
    with pytest.raises(UserError) as caught:
        load(*arguments, **named)
    return str(caught.value)


def test_the_example_shows_every_setting_at_its_default():
    assert load_settings(str(EXAMPLE), {}, {}) == Settings()
    assert set(setting_paths(Settings)) - set(read_yaml(str(EXAMPLE)).origins) == set()


def test_the_workers_in_the_example_load_once_uncommented(load):
    first, second = load(re.sub(r"(?m)^  # ", "  ", EXAMPLE.read_text())).workers
    assert (first.url, second.name) == ("http://127.0.0.1:8100", "gpu-1")


def test_flags_override_variables_which_override_the_file(load):
    settings = load(
        "port: 1\ntokenizer: file\nredis: {namespace: file, lease: 9}\nworkers: ['http://f:1']",
        {
            "PREFIXGATE_PORT": "2",
            "PREFIXGATE_TOKENIZER": "",
            "PREFIXGATE_REDIS__NAMESPACE": "variable",
            "PREFIXGATE_WORKERS": "http://a:1, http://b:1,",
        },
        {"port": 3, "tokenizer": None, "redis.url": "redis://flag"},
    )
    assert (settings.port, settings.tokenizer) == (3, "file")
    assert (settings.redis.namespace, settings.redis.lease) == ("variable", 9)
    assert settings.redis.url.get_secret_value() == "redis://flag"
    assert [worker.url for worker in settings.workers] == ["http://a:1", "http://b:1"]


def test_a_variable_can_name_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 7")
    assert load_settings(None, {"PREFIXGATE_CONFIG": str(tmp_path / "c.yaml")}, {}).port == 7


def test_the_variables_that_kubernetes_injects_are_ignored(load):
    injected = {
        "PORT": "tcp://10.0.0.1:80",
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP": "80",
        "PORT_80_TCP": "tcp://10.0.0.1:80",
        "PORT_80_TCP_ADDR": "10.0.0.1",
    }
    services = ["PREFIXGATE", "PREFIXGATE_REDIS", "PREFIXGATE_WORKER_0"]
    environ = {f"{name}_{key}": text for name in services for key, text in injected.items()}
    assert load(environ=environ) == Settings()


def test_values_are_typed_by_the_setting_and_not_by_their_look(load):
    settings = load("port: 010\nsecret: 1234\nredis: {namespace: no, timeout: 1e-1}\ntree:\n")
    assert (settings.port, settings.secret.get_secret_value()) == (10, "1234")
    assert (settings.redis.namespace, settings.redis.timeout) == ("no", 0.1)


def test_anchors_supply_the_keys_that_a_mapping_leaves_out(load):
    text = "workers:\n- &a {url: 'http://a:1', cache_tokens: 5}\n- {<<: *a, url: 'http://b:1'}"
    second = load(text).workers[1]
    assert (second.url, second.cache_tokens) == ("http://b:1", 5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(load, encoding):
    assert load("port: 7\r\ntokenizer: café\r\n", encoding=encoding).tokenizer == "café"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\nprot: 1", "c.yaml:2: unknown key prot. Did you mean port?"),
        ("redis:\n  leas: 1", "c.yaml:2: unknown key redis.leas. Did you mean redis.lease?"),
        ("tree:\nblock_size: 1", "unknown key block_size. Did you mean tree.block_size?"),
        ("tree: {zzz: 1}", "unknown key tree.zzz. Known here: block_size, "),
        ("workers:\n- url: http://a\n  nme: b", "Did you mean workers[0].name?"),
        ("workers:\n- name: b", "c.yaml:2: workers[0].url is missing"),
        ("port: yes", "c.yaml:1: port: should be a valid integer (got 'yes')"),
        ("port:", "port: should be a valid integer (got no value)"),
        ("tree:\n  block_size: 0", "c.yaml:2: tree.block_size: should be greater than or equal"),
        ("redis: localhost", "redis: should hold keys of its own: url, "),
        ("port: 1\nhost: a\nport: 2", "c.yaml:3: port is already set at c.yaml:1"),
        ("tree:\n\tblock_size: 1", "Use plain spaces, not tabs"),
        ("host:\xa0a\nport: 1", "Use plain spaces, not no-break spaces"),
        ("host: a\nport: 1: 2", "c.yaml:2: not valid YAML"),
        ("port: 1\n---\nport: 2", "expected a single document"),
        ("port:1", "with a space after the colon"),
        ("port: !ENV PORT", "tags are not supported"),
        ("workers: &a [*a]", "nested too deeply"),
        ("[a]: 1", "expected a name"),
        ("port: \0", "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named_on_one_line(load, text, expected):
    (line,) = refusal(load, text).splitlines()
    assert expected in line


def test_each_mistake_is_blamed_on_the_source_that_won(load):
    message = refusal(
        load,
        "port: 1\nworkers: ['http://a:1']\ntree: {block_size: 0}",
        {"PREFIXGATE_PORT": "x", "PREFIXGATE_TREE__MAX_IDLE": "1"},
        {"workers": [{"name": "a"}]},
    )
    sources = [line.split(": ")[0] for line in message.splitlines()]
    assert sources == ["PREFIXGATE_PORT", "command line", "c.yaml:3"]


def test_a_wrong_variable_gets_the_nearest_right_one(load):
    message = refusal(load, environ={"PREFIXGATE_REDIS_URL": "redis://a"})
    assert message == "PREFIXGATE_REDIS_URL: unknown variable. Did you mean PREFIXGATE_REDIS__URL?"


def test_a_wrong_choice_gets_the_nearest_right_one():
    class Options(Section):
        dtype: Literal["float32", "bfloat16"] | None = None

    assert refusal(load_options, Options, {"dtype": "flaot32"}).endswith("Did you mean float32?")


@pytest.mark.parametrize(
    "text",
    [
        "secrte: hunter2",
        "secret: [hunter2]",
        "secret: *hunter2",
        "secret: !hunter2",
        "secret: 'hunter2",
        "secret:hunter2",
        "{secret:hunter2}",
        "secret: hunter2\nsecret: hunter2",
        "redis: redis://:hunter2@host",
        "workers: http://user:hunter2@host",
        "workers: ['http://user:hunter2@host', 'http://host?key=hunter2']",
        "redis: {url: ':hunter2@host'}",
        "workers: [{api_key: hunter2}]",
        "port: http://user:hunter2@host",
        "port: user:hunter2@host",
    ],
)
def test_errors_never_repeat_a_secret(load, text):
    assert "hunter2" not in refusal(load, text)
