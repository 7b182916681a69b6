"""Arrays, compiled programs and messages: what every layer runs on."""
