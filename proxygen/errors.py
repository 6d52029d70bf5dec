"""The two ways in which a stage ends early on purpose."""

# Their exit statuses. 75 is EX_TEMPFAIL.
REFUSED, STOPPED = 2, 75


class Refused(Exception):
    """The request cannot be carried out. The message names the cause and the remedy."""


class Stopped(BaseException):
    """A signal ended the stage, and running it again is safe.

    Like KeyboardInterrupt, it must pass through the `except Exception` of other libraries.
    """
