"""Text generation: from a prompt to token ids, through a decoder, and back to text."""
