"""The public routes. They parse, call and format."""
