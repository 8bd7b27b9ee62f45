"""Whether the engine can serve."""

import asyncio
import contextlib
import logging

from ..engine import Engine, Sampling
from .errors import ApiError

PROBE_SECONDS = 5

logger = logging.getLogger("rooftop")


class Health:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._has_logged_closure = False

    def check_open(self) -> None:
        if not (stats := self._engine.stats()).closed:
            return
        if stats.fault and not self._has_logged_closure:
            self._has_logged_closure = True
            logger.error("The engine has closed, so restart the server: %s", stats.fault)
        message = "the engine has closed, and the server needs a restart"
        raise ApiError(503, message, code="engine_closed")

    async def check(self) -> None:
        """Tries one token after a fault, or else no traffic would ever show a recovery."""
        self.check_open()
        if (fault := self._engine.stats().fault) is None:
            return
        with contextlib.suppress(Exception):  # whatever an executor raised, or the timeout
            async with asyncio.timeout(PROBE_SECONDS):
                await self._engine.submit([[0]], Sampling(max_tokens=1)).ready()
            return
        logger.error("The engine has failed: %s", fault)
        raise ApiError(503, "the engine has failed; the server's log says why")
