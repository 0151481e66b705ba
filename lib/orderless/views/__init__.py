"""Pictures, words and HTML for what `influence` finds. They compute nothing."""
