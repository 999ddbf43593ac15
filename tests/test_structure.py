"""Rules for the source that import-linter cannot check."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = {
    file.relative_to(ROOT): ast.parse(file.read_text())
    for package in ("router", "worker", "benchmark", "prefixgate")
    for file in (ROOT / package).rglob("*.py")
}
CLASSES = [
    (file, node)
    for file, module in MODULES.items()
    for node in ast.walk(module)
    if file.parts[0] in ("router", "worker") and isinstance(node, ast.ClassDef)
]


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in CLASSES)
    assert [name for name, count in names.items() if count > 1] == []


def test_a_class_that_another_folder_uses_says_what_it_is():
    borrowed = {
        (Path(node.module.replace(".", "/") + ".py"), alias.name)
        for file, module in MODULES.items()
        for node in ast.walk(module)
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[:-1] != [*file.parent.parts]
        for alias in node.names
    }
    bare = [(file, node.name) for file, node in CLASSES if not ast.get_docstring(node)]
    assert sorted(f"{file}: {name}" for file, name in borrowed.intersection(bare)) == []
