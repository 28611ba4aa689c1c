"""A model's record as it was last stored, with the edits that are not stored yet."""

from serving.core.record import Edit, Record, edited


class RecordDraft:
    def __init__(self, stored: Record) -> None:
        self.stored = self.current = stored
        self.unsaved: list[Edit] = []
        self.is_saving = False

    def edit(self, edit: Edit) -> bool:
        """Returns whether it changed anything."""
        draft = edited(self.current, [edit])
        if draft == self.current:
            return False
        self.current = draft
        self.unsaved.append(edit)
        return True

    def hear(self, found: Record) -> None:
        """Adopt what another server has written. During a save, it could be our own write."""
        if found.revision > self.stored.revision and not self.is_saving:
            self.saved(found, 0)

    def saved(self, stored: Record, edits: int) -> None:
        """The first `edits` unsaved edits are in `stored`. The later ones apply to it again."""
        del self.unsaved[:edits]
        self.stored, self.current = stored, edited(stored, self.unsaved)
