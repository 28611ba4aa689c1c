"""What the controller holds for one model."""

from dataclasses import dataclass, field

from serving.core.evidence import Evidence
from serving.core.specs import Listing
from serving.lifecycle.records import RecordDraft
from serving.lifecycle.state import Desired, Status


@dataclass
class Entry:
    """One model. `step` alone writes its status, and its poller alone its listing."""

    desired: Desired
    status: Status = field(default_factory=Status)
    listing: Listing = field(default_factory=Listing)
    record: RecordDraft | None = None
    evidence: tuple[tuple[str, int], Evidence] | None = None  # With its instance and stage.
    warnings: tuple[str, ...] = ()  # Those that have been logged.
    from_root: bool = False

    def is_configured(self) -> bool:
        return not (self.desired.removed or self.desired.shard_of)

    def has_parts(self) -> bool:
        found = [each.traits for each in self.listing.found.values()]
        live = [each.spec.traits for each in self.status.instances.values()]
        return self.desired.options.fans_out or any(each.uses for each in (*found, *live))
