import pytest

from prefixgate.config.load import load_settings
from prefixgate.config.watch import Watcher
from prefixgate.errors import UserError

GOOD = "workers: ['http://a:1']\napi_key: first-key\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "first").write_text(GOOD)
    (link := tmp_path / "config.yaml").symlink_to("first")
    return link


@pytest.fixture
def watcher(file):
    return Watcher(str(file), lambda: load_settings(str(file), {}, {"port": 7}))


def test_a_swapped_symlink_is_loaded_once_it_has_settled(file, watcher):
    file.with_name("second").write_text(GOOD.replace("a:1", "b:1"))
    file.with_name("next").symlink_to("second")
    file.with_name("next").replace(file)
    assert [watcher.poll() for _ in range(3)] == [False, True, False]
    assert (watcher.settings.workers[0].url, watcher.settings.port) == ("http://b:1", 7)


@pytest.mark.parametrize("text", [None, "", GOOD[:15], GOOD[:24], GOOD + "prot: 1"])
def test_a_missing_broken_or_cut_file_is_logged_once_and_changes_nothing(
    file, watcher, caplog, text
):
    before = watcher.settings
    file.unlink() if text is None else file.write_text(text)
    assert not any(watcher.poll() for _ in range(4))
    assert watcher.settings is before
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ({"host": "0.0.0.0"}, "0.0.0.0 is not a loopback address"),
        ({"processes": 2}, "several processes share their tree through Redis"),
        ({"api_key": "hunter2-key", "admin_key": "hunter2-key"}, "a key is used twice"),
    ],
)
def test_settings_that_clash_get_one_line(flags, start):
    with pytest.raises(UserError) as caught:
        load_settings(None, {}, flags)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(start) and "hunter2" not in line
