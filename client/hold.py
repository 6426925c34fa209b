"""Keeping a unit loaded."""

import logging
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.store.fleet.holds import HOLD_SECONDS

logger = logging.getLogger(__name__)


class Hold:
    """Keeps a unit warm until `release`, the end of its `with` block, or the death of this process."""

    def __init__(self, transport: Transport, unit: str, on_release: Callable[["Hold"], None]) -> None:
        self._transport = transport
        self._on_release = on_release
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self.unit = transport.renew_hold(unit, self._token, is_new=True)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._renewer.join()
        self._on_release(self)
        # If the fleet can't be reached, the hold expires anyway, since nothing renews it.
        with suppress(FleetError):
            self._transport.end_hold(self.unit, self._token)

    def _renew(self) -> None:
        while not self._released.wait(HOLD_SECONDS / 4):
            try:
                self._transport.renew_hold(self.unit, self._token, is_new=False)
            except FleetError as error:
                logger.warning("The hold on %s can't be renewed: %s", self.unit, error.message)
