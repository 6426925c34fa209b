"""The Wyoming protocol, by which Home Assistant transcribes and speaks."""
