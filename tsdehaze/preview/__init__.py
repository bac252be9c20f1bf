"""Self-contained HTML previews of a job."""
