"""Arrays, compiled programs and threads: what every layer runs on."""
