"""fairscale's flat layout, as pure tensor functions."""
