"""What a watcher leaves for the next one, which may be of a later release. It holds no secret.

A field is never renamed, and a new one has a default. Any other change needs a new FORMAT.
"""

from dataclasses import dataclass, field, replace

import msgspec

from serving.config.models import ModelConfig
from serving.config.settings import Settings
from serving.core.record import Record
from serving.core.reports import GatewayReport, pack, unpack
from serving.core.routes import Table
from serving.lifecycle.catalog import Catalog
from serving.lifecycle.controller import Controller
from serving.lifecycle.entry import Entry
from serving.lifecycle.fleet import Fleet, Host, Tenant
from serving.lifecycle.records import RecordDraft
from serving.lifecycle.state import Desired, ShardOf, Status

FORMAT = 1


@dataclass(frozen=True)
class Origin:
    """Where the list of models came from. A reload RPC may have changed the list since."""

    flags: str = ""  # A digest.
    polled_file: str = ""
    configured: str = ""  # A digest of the models that the flags or the file gave.
    paths_at_start: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelState:
    config: str  # JSON.
    status: Status
    removed: bool = False
    unsaved: Record | None = None  # Its record, while that differs from the state file.
    shard_of: ShardOf | None = None
    from_root: bool = False
    calls: int = 0  # Since it was loaded on demand.


@dataclass(frozen=True)
class Snapshot:
    format: int
    origin: Origin
    models: dict[str, ModelState]
    hosts: dict[str, Host]
    tenants: dict[str, dict[str, Tenant]]
    gateways: dict[str, int]  # The table that each has.
    serial: int
    ready: bool
    issued: int
    steps: int
    loads: dict[tuple[str, str], int] = field(default_factory=dict)
    load_micros: dict[str, int] = field(default_factory=dict)
    catalog: bytes = b""


@dataclass(frozen=True)
class _Head:
    format: int


def take(controller: Controller, origin: Origin) -> bytes:
    fleet, usage = controller.fleet, controller.residency.usage
    models = {
        name: ModelState(
            each.desired.config.model_dump_json(exclude_unset=True),
            each.status,
            each.desired.removed or name in controller.hidden,
            each.record.current if each.record and each.record.unsaved else None,
            each.desired.shard_of,
            each.from_root,
            usage[name].calls if name in usage else 0,
        )
        for name, each in controller.entries.items()
    }
    snapshot = Snapshot(
        format=FORMAT,
        origin=origin,
        models=models,
        hosts=fleet.hosts,
        tenants=fleet.tenants,
        gateways={name: report.serial for name, (_, report) in fleet.gateways.items()},
        serial=controller.table.serial,
        ready=controller.table.ready,
        issued=fleet.issued,
        steps=controller.steps,
        loads=dict(controller.journal.loads),
        load_micros=dict(controller.journal.load_micros),
        catalog=controller.catalog.packed,
    )
    return pack(snapshot)


def restore(data: bytes, settings: Settings, fleet: Fleet, now: float) -> tuple[Controller, Origin]:
    """`fleet` is a new one. Raises ValueError for a snapshot that this release cannot read."""
    try:
        if (found := unpack(_Head, data).format) != FORMAT:
            raise ValueError(f"it has format {found}")
        snapshot = unpack(Snapshot, data)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    fleet = replace(fleet, hosts=snapshot.hosts, tenants=snapshot.tenants, issued=snapshot.issued)
    fleet.gateways = {n: (now, GatewayReport(n, serial)) for n, serial in snapshot.gateways.items()}
    fleet.renew_leases(now)
    for name in fleet.hosts.keys() - fleet.cluster.apps:
        fleet.hosts[name].release = fleet.release  # It is this one that will deploy it.
    controller = Controller(settings, fleet)
    for name, saved in snapshot.models.items():
        config = ModelConfig.model_validate_json(saved.config)
        options, shard = settings.load_options(config), saved.shard_of
        if shard:
            options = replace(options, shards=shard.count, shard=shard.number)
        desired = Desired(config, options, settings.config, saved.removed, shard)
        controller.entries[name] = entry = Entry(desired, saved.status, from_root=saved.from_root)
        if settings.config.loads_on_demand(config) and not saved.removed:
            controller.residency.admit(name, now, held=not saved.status.instances)
            controller.residency.usage[name].calls = saved.calls
        if saved.unsaved:
            entry.record = RecordDraft(saved.unsaved)
            entry.record.unsaved.append(lambda _: None)
            controller.journal.to_save.add(name)
    if snapshot.catalog:
        catalog = Catalog.unpack(snapshot.catalog)
        controller.know(catalog if settings.config.model_root else Catalog(catalog.configured))
    controller.table = Table(snapshot.serial, ready=snapshot.ready)
    controller.steps = snapshot.steps
    controller.journal.loads.update(snapshot.loads)
    controller.journal.load_micros.update(snapshot.load_micros)
    controller.touch(controller.entries)
    return controller, snapshot.origin
