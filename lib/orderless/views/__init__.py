"""Pictures and the widget. They import results, and are loaded only to draw."""
