"""Keeps the controller's entries in step with what composite versions need of them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from serving.core.record import Record
from serving.core.specs import Spec
from serving.lifecycle import parts, shards
from serving.lifecycle.entry import Entry
from serving.lifecycle.records import RecordDraft
from serving.lifecycle.state import Model, Observed, Parts

if TYPE_CHECKING:
    from serving.lifecycle.controller import Controller


class Composition:
    def __init__(self, controller: "Controller") -> None:
        self._controller = controller
        self.by_model: dict[str, Parts] = {}
        self.used: set[str] = set()  # The models that some version uses.

    def survey(self) -> None:
        controller, entries = self._controller, self._controller.entries
        composites = [name for name, each in entries.items() if each.has_parts()]
        specs = {name: parts.composite_specs(controller.model(name)) for name in composites}
        all_specs = [spec for each in specs.values() for spec in each]
        self.used = {use.name for spec in all_specs for use in spec.traits.uses}
        self._keep_shards([spec for spec in all_specs if spec.options.fans_out])

        def find(name: str) -> Model | None:
            if (
                name in entries
                and not entries[name].desired.removed
                and name not in controller.hidden
            ):
                return controller.model(name)
            # One that is about to wake has nothing to show yet.
            is_known = name in controller.catalog.names
            return Model(entries[composites[0]].desired, Observed()) if is_known else None

        before, self.by_model = self.by_model, parts.survey(specs, find)
        names = (before.keys() | self.by_model.keys()) & entries.keys()
        controller.touch(name for name in names if before.get(name) != self.by_model.get(name))

    def _keep_shards(self, specs: list[Spec]) -> None:
        """Have an entry for each shard of these versions, and for no other."""
        entries = self._controller.entries
        wanted = {
            each.config.name: each
            for spec in specs
            for each in shards.desired(entries[spec.model].desired, spec)
        }
        entries |= {name: Entry(wanted[name]) for name in wanted.keys() - entries.keys()}
        for name, entry in entries.items():
            if of := entry.desired.shard_of:
                before = entry.desired, entry.listing
                entry.desired = wanted.get(name) or replace(entry.desired, removed=True)
                entry.record = entry.record or RecordDraft(Record())
                if whole := entries.get(of.model):
                    base_path = whole.desired.config.base_path
                    entry.listing = shards.listing(
                        entry.desired, entry.listing, base_path, whole.listing
                    )
                if before != (entry.desired, entry.listing):
                    self._controller.hear({name})
