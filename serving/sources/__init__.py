"""Storage: listing, staging and publishing versions."""
