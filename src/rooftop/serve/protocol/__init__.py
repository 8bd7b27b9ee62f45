"""What the protocols share: their fields, one kind of chat, and a reply made of blocks."""
