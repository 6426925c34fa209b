"""What any of the fleet's processes reads from its machine: settings, texts and their language, GPUs and cores."""
