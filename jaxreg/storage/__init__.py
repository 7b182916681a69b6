"""Results on disk. docs/saving.md defines the format."""
