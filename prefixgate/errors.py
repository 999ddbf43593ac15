"""The one error that the command line reports without a traceback."""


class UserError(Exception):
    """Something that the user can put right. Each line of the message is one problem."""


def summary(error: BaseException) -> str:
    """A library's error on one line."""
    return " ".join(str(error).split()) or type(error).__name__
