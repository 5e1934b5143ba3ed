"""What an edit of specs would do to the live cluster."""
