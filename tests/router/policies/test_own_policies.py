"""Policies from a file, their parameters, and their mistakes."""

import pytest

from router.policies import find_policy
from router.policies.parameters import sweep
from router.scheduling.policy import PolicyError
from tests.mocks import MockWorker, chat, gateway
from tests.router.fleet_model import Rig, prompt

CHOOSE = "    def choose(self, job, hits):\n        return "


@pytest.fixture
def policy_file(tmp_path):
    def write(body):
        head = "from router.policies import Policy\nclass Mine(Policy):\n"
        (file := tmp_path / "mine.py").write_text(head + body, "utf-8-sig", newline="\r\n")
        return f"{file}:Mine"

    return write


@pytest.mark.parametrize(
    "definition",
    [
        "    place = 0\n",
        "    def __init__(self, place=0):\n        self.place = place\n",
        "    def __init__(self, place):\n        self.place = place\n",
        "    def __init__(self, c, place=0):\n        super().__init__(c); self.place = place\n",
    ],
)
def test_a_parameter_is_a_class_value_or_an_argument(policy_file, definition):
    spec = policy_file(definition + CHOOSE + "self.context.targets[self.place]")
    assert [Rig(each).serve(prompt(a=100)) for each in sweep(f"{spec}:place=2,1")] == ["C", "B"]


def test_a_baselines_weights_can_be_swept():
    specs = sweep("dynamo:credit=1,2.5, scale=4")
    assert specs == ["dynamo:credit=1,scale=4", "dynamo:credit=2.5,scale=4"]
    changed = Rig(specs[1]).pool.policy
    assert (changed.credit, changed.scale, find_policy("dynamo").credit) == (2.5, 4, 1)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("dynamo:credits=1", "no parameter 'credits'. It has credit, "),
        ("sglang:imbalance=lots", "imbalance should be one number"),
        ("dynamo:scale=1,scale=2", "twice"),
        ("absent.py:Mine", "there is no file absent.py"),
    ],
)
def test_a_wrong_spec_is_named(spec, words):
    with pytest.raises(ValueError, match=words):
        find_policy(spec)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("    def chose(self): ...", "needs a method choose"),
        ("    def choose(self job): ...", r"SyntaxError.*mine\.py, line 3"),
        ("    limit = 1 / 0", r"mine\.py line 3: ZeroDivisionError"),
        (
            "    def __init__(self):\n        self.a = b\n" + CHOOSE + "1",
            r"mine\.py line 4: NameError",
        ),
        (CHOOSE + "job.tokens", r"mine\.py line 4: AttributeError"),
        (CHOOSE + "max(hits.values())", "choose should return a key of hits or None, not .* int"),
        (CHOOSE + "None\n    def rank(self, job): pass", "rank should return a number"),
    ],
)
def test_a_mistake_is_named(policy_file, body, words):
    with pytest.raises((ValueError, PolicyError), match=words):
        raise Rig(policy_file(body)).submit(prompt(a=100)).refusal.__cause__


async def test_in_a_gateway_a_mistake_fails_only_its_request(policy_file, caplog):
    policy = policy_file(CHOOSE + "list(hits)[job.prompt.tokens // 100]")
    async with MockWorker() as worker, gateway(worker, policy=policy) as front:
        error = (await front.post(chat("long " * 900))).json()["error"]
        assert error["code"] == "policy_error" and "mine.py" not in error["message"]
        assert "mine.py line 4: IndexError" in caplog.text
        assert await front.worker_for(chat("hi")) == worker.name and front.is_idle()
