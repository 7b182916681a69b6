"""The timed calls that take a `Problem`, by library, so that a process imports only its own."""
