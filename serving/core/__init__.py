"""The types that the other packages share."""
