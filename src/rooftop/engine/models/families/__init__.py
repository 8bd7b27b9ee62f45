"""Each family turns its config.json into a `Model`."""
