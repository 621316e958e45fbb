"""What a job keeps in its output. `docs/stores.md` describes the formats."""
