"""From the objects that users pass to blocks, and back."""
