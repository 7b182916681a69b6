"""From a table's columns to features: levels, gaps and terms."""
