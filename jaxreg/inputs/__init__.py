"""The user's arguments, frames and tables become one problem, once."""
