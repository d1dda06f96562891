"""From files to examples and questions."""
