"""Runs Helm on the chart, and reads what it makes as a pod would."""

import base64
import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.tools import ROOT, tool

CHART = ROOT / "deploy/helm/prefixgate"
EVERY_OPTION = yaml.safe_load(Path(__file__).with_name("every_option.yaml").read_text())
SMALLEST = {"gateway": {"image": "gateway"}, "pools": {"a": {"image": "worker", "model": "m"}}}


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    command = [tool("helm"), *arguments, *([CHART, "--values=-"] if values else [])]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def merged(base, changes):
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return changes


def render(values):
    """The objects of a release named prefixgate, by kind and the end of their name."""
    documents = yaml.safe_load_all(helm("template", "prefixgate", "--namespace=ns", values=values))
    return {
        (each["kind"], each["metadata"]["name"].removeprefix("prefixgate-")): each
        for each in documents
        if each
    }


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def process_of(container, read_secret):
    """A container's command line and environment, with secrets and $(NAME) filled in."""
    environ = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda name: environ.get(name[1], name[0]), text)

    for variable in container["env"]:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            environ[variable["name"]] = read_secret(source["name"])[source["key"]]
        else:
            environ[variable["name"]] = expand(variable["value"])
    return [expand(word) for word in container["command"] + container.get("args", [])], environ
