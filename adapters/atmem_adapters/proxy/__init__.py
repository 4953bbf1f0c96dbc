"""An HTTP proxy that adds task memory to an agent written in any language."""
