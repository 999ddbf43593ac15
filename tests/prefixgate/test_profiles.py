"""What `--profile` takes."""

import pytest

from prefixgate.errors import UserError
from prefixgate.profiles import read_profile
from worker.runners.emulated.timing import Profile


def test_a_name_with_changes():
    assert read_profile("h100-8b") == read_profile(None)
    changed = read_profile("h100-8b:max_running=8, step=2e-2")
    assert changed == Profile(max_running=8, step=0.02)


def test_a_file_as_notepad_saves_it(tmp_path):
    (path := tmp_path / "mine.json").write_bytes(b'\xef\xbb\xbf{\r\n"step": 0.02\r\n}\r\n')
    assert read_profile(str(path)) == Profile(step=0.02)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("h100", "Named profiles: h100-8b, "),
        ("h100-8b:stpe=1", "unknown field `stpe`"),
        ("h100-8b:step=fast", "step"),
        ("h100-8b:step=-1", "step"),
    ],
)
def test_a_mistake_is_named(spec, message):
    with pytest.raises(UserError, match=message):
        read_profile(spec)
