"""The page as one document, with a policy that lets it load nothing else."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files


@cache
def page() -> tuple[str, dict[str, str]]:
    """Its HTML, and the headers to send with it."""
    html, style, *scripts = (
        files("router.admin.live").joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", "parts.js", "sections.js", "page.js")
    )
    script = "\n".join(scripts)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, {"Content-Security-Policy": policy, "Cache-Control": "no-store"}


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
