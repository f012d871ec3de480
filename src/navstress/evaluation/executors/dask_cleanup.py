"""Ends a run on every Dask worker when its client disconnects. Import it only where `distributed` is installed."""

import asyncio
import pickle
from collections.abc import Callable

from distributed import Scheduler, SchedulerPlugin

_pending_broadcasts: set[asyncio.Task[object]] = set()


class DisconnectCleanup(SchedulerPlugin):
    """Calls `cleanup` on every worker once the client is gone, since a client that is killed cannot do so itself.

    Args:
        client_id: The `id` of the Dask client.
        cleanup: A picklable function without parameters.
    """

    def __init__(self, client_id: str, cleanup: Callable[[], None]) -> None:
        self.name = f"navstress-cleanup-{client_id}"
        self._client_id = client_id
        self._pickled_cleanup = pickle.dumps(cleanup)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """Broadcasts `cleanup` if `client` is the one that registered this plugin."""
        if client != self._client_id:
            return
        scheduler.remove_plugin(self.name)
        # The message that `Client.run` sends.
        message = {"op": "run", "function": self._pickled_cleanup, "args": pickle.dumps(()), "kwargs": pickle.dumps({})}
        broadcast = asyncio.create_task(scheduler.broadcast(msg=message, on_error="ignore"))
        _pending_broadcasts.add(broadcast)
        broadcast.add_done_callback(_pending_broadcasts.discard)
