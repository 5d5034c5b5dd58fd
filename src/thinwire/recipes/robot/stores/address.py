"""A database's address, with its password kept out of arguments, settings and messages."""

import os
import re
from urllib.parse import unquote, urlsplit

from thinwire import UsageError

PASSWORD_VARIABLE = "THINWIRE_DB_PASSWORD"

_ADDRESS = re.compile(r"(-[\w-]*=)?\w+://")
"""A whole argument or a flag's value, and not one of a task's options."""
_IN_AUTHORITY = re.compile(r"(://[^:@/]*):(.*)@", re.DOTALL)
_LONE_NAME = re.compile(r"://([^:@/]+)@")
"""redis-cli reads it as the password. With the variable set, it is the user's name."""
_IN_QUERY = re.compile(r"(?<=[?&])password=([^&]*)&?")


def without_password(argument: str) -> str:
    """The password moves to the environment, where the processes that we start find it too."""
    if not _ADDRESS.match(argument):
        return argument
    if match := _IN_QUERY.search(argument):
        os.environ[PASSWORD_VARIABLE] = unquote(match[1])
        argument = argument.replace(match[0], "").rstrip("?&")
    if match := _IN_AUTHORITY.search(argument):
        os.environ[PASSWORD_VARIABLE] = unquote(match[2])
        user = "://" if match[1] == "://" else f"{match[1]}@"
        argument = argument[: match.start()] + user + argument[match.end() :]
    elif not os.environ.get(PASSWORD_VARIABLE) and (match := _LONE_NAME.search(argument)):
        os.environ[PASSWORD_VARIABLE] = unquote(match[1])
        argument = argument.replace(match[0], "://")
    return argument


def require_redis(url: str) -> None:
    try:
        place = urlsplit(url)
        is_sound = place.scheme in ("redis", "rediss") and place.hostname and place.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:  # It is not shown, since a password in a wrong place would be too.
        raise UsageError(
            "--db takes redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS. Leave it "
            "out for SQLite in the run folder"
        )
