"""How every command logs."""

import logging
import os

# These report each request or each step of starting up at INFO.
CHATTY = ("httpx", "httpx2", "httpcore", "httpcore2", "uvicorn")


def configure_logging(level: str) -> None:
    logging.basicConfig(
        level=level.upper(),
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    for name in CHATTY:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.getLogger().level))
    # Otherwise transformers advises a gateway, which needs only tokenizers, to install torch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
