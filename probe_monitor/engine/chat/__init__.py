"""Between messages and tokens: templates, rendering and replies."""
