"""Open the store that the flags name."""

import time

from thinwire.recipes.robot.options import CommonOptions
from thinwire.recipes.robot.stores.address import require_redis
from thinwire.recipes.robot.stores.redis import RedisStore
from thinwire.recipes.robot.stores.sqlite import SQLiteStore
from thinwire.recipes.robot.stores.store import Store, Unreachable

FOLDER = "store"

_CHECK_SECONDS = 2


def open_store(options: CommonOptions) -> Store:
    if options.db is None:
        return SQLiteStore(options.folder / FOLDER / "store.sqlite")
    require_redis(options.db)
    return RedisStore(options.db, options.prefix or "robot")


def check_store(options: CommonOptions) -> list[str]:
    """A wrong address should end a command at once. It returns the store's risks."""
    store, deadline = open_store(options), time.monotonic() + _CHECK_SECONDS
    try:
        while True:
            try:
                return store.risks()
            except Unreachable as error:
                if time.monotonic() > deadline:
                    advice = ". Start it, or check --db and the firewall" * bool(options.db)
                    raise Unreachable(f"{error}{advice}") from None
                time.sleep(0.2)
    finally:
        store.close()
