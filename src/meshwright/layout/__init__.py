"""Meshes, placements, layouts and the routes between them. Pure data: nothing here communicates."""
