"""The policy that docs/policies.md shows, taken from the page so that the page stays true."""

from pathlib import Path

page = (Path(__file__).parent.parent / "docs" / "policies.md").read_text()
exec(page.split("```python")[1].split("```")[0])
