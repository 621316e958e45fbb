"""The stages of a job. Each does only what its records say is missing."""
