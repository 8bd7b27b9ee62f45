"""Who is next: of the calls that came before any command, the one with the fewest running."""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterator

from .request import Listener, Request, Ticket


class Queue:
    """The requests of one call share a listener, and keep their order. Equal calls take turns."""

    def __init__(self) -> None:
        self._tickets: set[Ticket] = set()
        self._calls: OrderedDict[Listener, OrderedDict[Request, None]] = OrderedDict()
        self._later: OrderedDict[Ticket, None] = OrderedDict()  # from the first command on

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._tickets

    def __iter__(self) -> Iterator[Ticket]:
        """Goes through a copy, so any thread may ask."""
        return iter(list(self._tickets))

    def add(self, ticket: Ticket) -> None:
        self._tickets.add(ticket)
        if isinstance(ticket, Request) and not self._later:
            self._line(ticket)[ticket] = None
        else:
            self._later[ticket] = None

    def put_back(self, request: Request) -> None:
        """Puts a preempted request first in its call, and before any command."""
        self._tickets.add(request)
        is_only = request.events not in self._calls
        self._line(request)[request] = None
        self._line(request).move_to_end(request, last=False)
        if is_only:
            self._calls.move_to_end(request.events, last=False)

    def head(self, running: Counter[Listener], passed: Container[Listener] = ()) -> Ticket | None:
        if not self._calls:
            return next(iter(self._later), None)
        best = None
        for call in self._calls:
            if call not in passed and (best is None or running[call] < running[best]):
                best = call
                if not running[call]:
                    break
        return None if best is None else next(iter(self._calls[best]))

    def remove(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        if ticket in self._later:
            del self._later[ticket]
            while isinstance(freed := next(iter(self._later), None), Request):
                self._line(freed)[freed] = self._later.pop(freed)
        elif isinstance(ticket, Request):
            del self._calls[ticket.events][ticket]
            if not self._calls[ticket.events]:
                del self._calls[ticket.events]
            elif not ticket.is_over:  # it has had its turn
                self._calls.move_to_end(ticket.events)

    def _line(self, request: Request) -> OrderedDict[Request, None]:
        return self._calls.setdefault(request.events, OrderedDict())
