"""Text on its way to a voice: cut into parts and sentences, and written out as it is said."""
