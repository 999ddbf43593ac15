"""What gateways tell each other besides the tree: load, tenants' spending and admin orders."""

import msgspec

from router.fleet.roster import Order, Roster
from router.scheduling.ledger import Load
from router.scheduling.scheduler import Scheduler
from router.tenants.directory import Directory
from router.tenants.tenant import Spending


class Report(msgspec.Struct):
    loads: dict[str, Load] = {}
    spending: dict[str, Spending] = {}
    orders: dict[str, Order] = {}
    held: int = 0


_decode = msgspec.msgpack.Decoder(Report).decode


class Gossip:
    def __init__(self, scheduler: Scheduler, tenants: Directory, roster: Roster) -> None:
        self._scheduler, self._tenants, self._roster = scheduler, tenants, roster
        self.held_elsewhere: list[int] = []

    def held(self) -> int:
        """The requests in every gateway's queue."""
        return len(self._scheduler.held) + sum(self.held_elsewhere)

    def tell(self) -> bytes:
        loads, held = self._scheduler.ledger.own_loads(), len(self._scheduler.held)
        return msgspec.msgpack.encode(
            Report(loads, self._tenants.spending(), self._roster.orders, held)
        )

    def hear(self, others: dict[str, bytes]) -> None:
        reports = {gateway: _decode(report) for gateway, report in others.items()}
        self.held_elsewhere = [report.held for report in reports.values()]
        self._scheduler.ledger.set_others([report.loads for report in reports.values()])
        work = self._tenants.hear({name: report.spending for name, report in reports.items()})
        for tenant, seconds in work.items():
            self._scheduler.policy.served_elsewhere(tenant, seconds)
        for report in reports.values():
            self._roster.merge(report.orders)
