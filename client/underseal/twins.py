"""Our errors as members of another library's tree too, so that an app's old handlers still fit."""

from functools import cache
from typing import Any, cast

from underseal_core.errors import Error, FormatError, NetworkError, Timeout


def twin(error: Error, request: object, *, timeout: type, broken: type, other: type) -> Exception:
    if isinstance(error, Timeout):
        other = timeout
    elif isinstance(error, NetworkError | FormatError):
        other = broken
    kind = _both(cast(type, type(error)), other)
    both: Any = kind.__new__(kind, *error.args)
    vars(both).update(vars(error))
    both.message, both.request, both.body = str(error), request, None
    return cast(Exception, both)


@cache
def _both(ours: type, theirs: type) -> type[Error]:
    def reduce(error: Error) -> object:  # Worker pools pickle errors, and this class has no name.
        return ours, error.args

    return type(ours.__name__, (ours, theirs), {"__module__": "underseal", "__reduce__": reduce})
