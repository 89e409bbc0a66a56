"""Images and other media in a prompt."""
