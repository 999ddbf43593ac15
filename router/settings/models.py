"""The settings of one model, where what its workers tell of it is not enough."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from router.sections import Section

ModelName = Annotated[str, Field(min_length=1)]


def _template_text(given: str) -> str:
    """As with vLLM's `--chat-template`, it is the template itself or the file that holds it."""
    if "{" in given:
        return given
    try:
        text = Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ValueError(f"cannot be read: {cause}") from None
    if "{" not in text:
        raise ValueError("names a file that holds no Jinja template")
    return text


class ModelSettings(Section):
    """How the gateway reads one model's prompts, and what else clients may call it."""

    name: ModelName
    tokenizer: ModelName | None = None
    chat_template: Annotated[str, AfterValidator(_template_text)] | None = None
    aliases: list[ModelName] = []
    scales_to_zero: bool = False
