"""The error classes. Where TVM raises one of Python's own errors, ours is a subclass of both."""


class Error(RuntimeError):
    """Any error that Treadle raises. `tvm.TVMError` is this class."""


class BadValueError(Error, ValueError):
    """An argument of the right type holds a value that cannot be used."""


class BadTypeError(Error, TypeError):
    """An argument is of the wrong Python type, dtype or kind of struct info."""


class BadDtypeError(BadTypeError, BadValueError):
    """A tensor that is given to a running program has the wrong dtype."""


class BadIndexError(Error, IndexError):
    """A position lies outside its sequence."""


class BadKeyError(Error, KeyError):
    """A name is not defined."""

    __str__ = Error.__str__  # KeyError would quote the message


class CheckError(Error, AssertionError):
    """A precondition that TVM states with `assert` does not hold."""


class UnsupportedError(Error, NotImplementedError):
    """The request is meaningful, but Treadle does not implement it."""


class DiagnosticError(Error):
    """A TVMScript program is malformed. The message shows the source line."""


class ScheduleError(Error):
    """A schedule step was refused, and the schedule is unchanged."""


class InternalError(Error):
    """An invariant of the compiler is broken: a bug in Treadle, not in the user's program."""
