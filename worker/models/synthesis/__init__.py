"""What the text-to-speech kinds share."""
